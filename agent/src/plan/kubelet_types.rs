//! Checks the types of `[kubelet]` values, because a kubelet does not start on a value that it cannot decode.

use anyhow::{Result, ensure};
use quanty_api::Table;
use serde_json::Value;

#[derive(Clone, Copy)]
enum FieldType {
    Boolean,
    Integer,
    Number,
    String,
    Duration,
    List,
    Table,
    ListOf(&'static FieldType),
    TableOf(&'static FieldType),
}

/// Fields that take a number or a string.
const UNTYPED_FIELDS: [&str; 2] = ["flushFrequency", "infoBufferSize"];

/// The type of a well-known field of a KubeletConfiguration, by its dotted path.
fn get_declared_type(field: &str) -> Option<FieldType> {
    Some(match field {
        "maxPods"
        | "podsPerCore"
        | "podPidsLimit"
        | "maxOpenFiles"
        | "maxParallelImagePulls"
        | "port"
        | "readOnlyPort"
        | "healthzPort"
        | "oomScoreAdj"
        | "registryPullQPS"
        | "registryBurst"
        | "eventRecordQPS"
        | "eventBurst"
        | "kubeAPIQPS"
        | "kubeAPIBurst"
        | "imageGCHighThresholdPercent"
        | "imageGCLowThresholdPercent"
        | "containerLogMaxFiles"
        | "containerLogMaxWorkers"
        | "evictionMaxPodGracePeriod"
        | "nodeLeaseDurationSeconds"
        | "nodeStatusMaxImages"
        | "logging.verbosity" => FieldType::Integer,
        "failSwapOn"
        | "failCgroupV1"
        | "serializeImagePulls"
        | "rotateCertificates"
        | "serverTLSBootstrap"
        | "protectKernelDefaults"
        | "seccompDefault"
        | "cpuCFSQuota"
        | "cgroupsPerQOS"
        | "enableServer"
        | "enableDebuggingHandlers"
        | "enableProfilingHandler"
        | "enableSystemLogHandler"
        | "enableSystemLogQuery"
        | "makeIPTablesUtilChains"
        | "registerNode"
        | "localStorageCapacityIsolation"
        | "authentication.anonymous.enabled"
        | "authentication.webhook.enabled" => FieldType::Boolean,
        "address"
        | "healthzBindAddress"
        | "clusterDomain"
        | "resolvConf"
        | "staticPodPath"
        | "containerLogMaxSize"
        | "cpuManagerPolicy"
        | "memoryManagerPolicy"
        | "topologyManagerPolicy"
        | "topologyManagerScope"
        | "reservedSystemCPUs"
        | "hairpinMode"
        | "tlsMinVersion"
        | "tlsCertFile"
        | "tlsPrivateKeyFile"
        | "providerID"
        | "kubeReservedCgroup"
        | "systemReservedCgroup"
        | "authorization.mode"
        | "memorySwap.swapBehavior" => FieldType::String,
        "syncFrequency"
        | "fileCheckFrequency"
        | "httpCheckFrequency"
        | "nodeStatusUpdateFrequency"
        | "nodeStatusReportFrequency"
        | "imageMinimumGCAge"
        | "imageMaximumGCAge"
        | "volumeStatsAggPeriod"
        | "cpuManagerReconcilePeriod"
        | "cpuCFSQuotaPeriod"
        | "runtimeRequestTimeout"
        | "streamingConnectionIdleTimeout"
        | "evictionPressureTransitionPeriod"
        | "shutdownGracePeriod"
        | "shutdownGracePeriodCriticalPods"
        | "containerLogMonitorInterval" => FieldType::Duration,
        "memoryThrottlingFactor" => FieldType::Number,
        "clusterDNS" | "tlsCipherSuites" | "allowedUnsafeSysctls" | "enforceNodeAllocatable" => {
            FieldType::ListOf(&FieldType::String)
        }
        "registerWithTaints" | "reservedMemory" | "shutdownGracePeriodByPodPriority" => {
            FieldType::ListOf(&FieldType::Table)
        }
        "kubeReserved"
        | "systemReserved"
        | "evictionHard"
        | "evictionSoft"
        | "evictionSoftGracePeriod"
        | "evictionMinimumReclaim"
        | "qosReserved"
        | "cpuManagerPolicyOptions"
        | "topologyManagerPolicyOptions" => FieldType::TableOf(&FieldType::String),
        "featureGates" => FieldType::TableOf(&FieldType::Boolean),
        "authentication" | "authorization" | "logging" | "memorySwap" => FieldType::Table,
        _ => return None,
    })
}

/// The syntax of Go's `time.ParseDuration`, which has no days and no spaces.
fn is_go_duration(text: &str) -> bool {
    let is_numeric = |letter: char| letter.is_ascii_digit() || letter == '.';
    let text = text.strip_prefix(['-', '+']).unwrap_or(text);
    let mut units = text.split(is_numeric).filter(|unit| !unit.is_empty());
    let mut numbers = text.split(|letter| !is_numeric(letter)).filter(|number| !number.is_empty());
    text == "0"
        || (text.starts_with(is_numeric)
            && !text.ends_with(is_numeric)
            && units.all(|unit| ["ns", "us", "µs", "μs", "ms", "s", "m", "h"].contains(&unit))
            && numbers.all(|number| number.parse::<f64>().is_ok()))
}

impl FieldType {
    fn infer_from(value: &Value) -> Option<Self> {
        match value {
            Value::Null => None,
            Value::Bool(_) => Some(Self::Boolean),
            Value::Number(_) => Some(Self::Number),
            Value::String(_) => Some(Self::String),
            Value::Array(_) => Some(Self::List),
            Value::Object(_) => Some(Self::Table),
        }
    }

    fn accepts_value(self, value: &Value) -> bool {
        match self {
            Self::Boolean => value.is_boolean(),
            Self::Integer => value.as_f64().is_some_and(|number| number.fract() == 0.0),
            Self::Number => value.is_number(),
            Self::String => value.is_string(),
            Self::Duration => value.as_str().is_some_and(is_go_duration),
            Self::List | Self::ListOf(_) => value.is_array(),
            Self::Table | Self::TableOf(_) => value.is_object(),
        }
    }

    fn describe_type(self) -> &'static str {
        match self {
            Self::Boolean => "true or false, without quotes",
            Self::Integer => "an integer, without quotes",
            Self::Number => "a number, without quotes",
            Self::String => "a string, in quotes",
            Self::Duration => "a duration in h, m, s or ms, such as \"1m30s\"",
            Self::List | Self::ListOf(_) => "a list",
            Self::Table | Self::TableOf(_) => "a table",
        }
    }
}

/// A field of `settings` that is not well known must have the type of its value in `current`, if it has one.
pub fn check_types(settings: &Table, current: &Table) -> Result<()> {
    settings.iter().try_for_each(|(key, value)| check_field(key, value, None, current.get(key)))
}

fn check_field(field: &str, value: &Value, element_type: Option<FieldType>, current: Option<&Value>) -> Result<()> {
    let is_untyped = UNTYPED_FIELDS.iter().any(|name| field.ends_with(name));
    let current_type = current.filter(|_| !is_untyped).and_then(FieldType::infer_from);
    let expected = element_type.or(get_declared_type(field)).or(current_type);
    if let Some(expected) = expected {
        ensure!(
            expected.accepts_value(value),
            "kubelet.{field} must be {}; correct the Change",
            expected.describe_type()
        );
    }
    let element_type = match expected {
        Some(FieldType::ListOf(element_type) | FieldType::TableOf(element_type)) => Some(*element_type),
        _ => None,
    };
    for (index, element) in value.as_array().into_iter().flatten().enumerate() {
        check_field(&format!("{field}[{index}]"), element, element_type, None)?;
    }
    for (key, element) in value.as_object().into_iter().flatten() {
        check_field(&format!("{field}.{key}"), element, element_type, current.and_then(|table| table.get(key)))?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use crate::plan::{
        plan,
        tests::{change, facts},
    };

    fn plan_settings(settings: &str) -> Result<(), String> {
        let mut facts = facts();
        facts.kubelet.config = toml::from_str("future = { limit = 1 }\nlogging.flushFrequency = 0").unwrap();
        plan(&facts, &change(&format!("[kubelet]\n{settings}"))).map(drop).map_err(|error| format!("{error:#}"))
    }

    #[test]
    fn a_value_of_the_wrong_type_is_refused() {
        for (settings, expected) in [
            ("maxPods = '200'", "kubelet.maxPods must be an integer"),
            ("maxPods = 'n/a'", "kubelet.maxPods must be an integer"),
            ("maxPods = 1.5", "kubelet.maxPods must be an integer"),
            ("failSwapOn = 'false'", "kubelet.failSwapOn must be true or false"),
            ("kubeReserved.cpu = 1", "kubelet.kubeReserved.cpu must be a string"),
            ("featureGates.A = 'true'", "kubelet.featureGates.A must be true or false"),
            ("clusterDNS = '10.0.0.10'", "kubelet.clusterDNS must be a list"),
            ("clusterDNS = [10]", "kubelet.clusterDNS[0] must be a string"),
            ("imageMaximumGCAge = '7d'", "kubelet.imageMaximumGCAge must be a duration"),
            ("syncFrequency = '30'", "kubelet.syncFrequency must be a duration"),
            ("future.limit = '2'", "kubelet.future.limit must be a number"),
        ] {
            let message = plan_settings(settings).unwrap_err();
            assert!(message.contains(expected), "{message}");
        }
    }

    #[test]
    fn valid_and_unknown_fields_are_accepted() {
        let settings = "maxPods = 200\nkubeReserved.cpu = '1'\nsyncFrequency = '1m0.5s'\nimageMinimumGCAge = '0'\n\
            future.limit = 2.5\nunknown = [1]\nlogging.flushFrequency = '5s'\nregisterWithTaints = [{ key = 'a' }]";
        assert_eq!(plan_settings(settings), Ok(()));
    }
}
