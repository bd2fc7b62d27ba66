//! Pulls the images of a pod's successor through CRI, so that nothing has to run inside them.

use std::{collections::BTreeSet, sync::Mutex};

use anyhow::Result;
use quanty_api::{
    ImageName,
    openyurt::{IMAGE_READY, NEXT_IMAGES, REVISION_PREFIX},
};
use serde_json::{Value, json};
use tracing::warn;

use super::upgrade::target;
use crate::{
    agent::detach,
    host::{
        cri::Cri,
        kube::{Kube, Pod},
        registry, retry,
    },
    inspect::Kubelet,
    journal::time_for_people,
};

/// Each pod's uid and revision, so that a repeated request starts no second pull.
static RUNNING: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());

fn condition(status: &str, reason: Option<&str>, message: &str) -> Value {
    let at = time_for_people();
    json!({ "type": IMAGE_READY, "status": status, "reason": reason, "message": message, "lastTransitionTime": at })
}

pub async fn start(kubelet: Kubelet, kube: Kube, pod: Pod) -> Result<()> {
    let revision = format!("{REVISION_PREFIX}{}", target(&pod));
    kube.set_condition(&pod, condition("False", None, &revision)).await?;
    // Without this list, the controller is OpenYurt's, which pulls by itself.
    let Some(images) = pod.status.condition(NEXT_IMAGES).and_then(|it| it["message"].as_str().map(String::from)) else {
        return Ok(());
    };
    let key = format!("{} {revision}", pod.metadata.uid);
    if RUNNING.lock().is_ok_and(|mut running| running.insert(key.clone())) {
        detach(async move || {
            let outcome = match pull(&kubelet, &kube, &pod, &images).await {
                Ok(()) => condition("True", Some("PullImageSuccess"), &revision),
                Err(error) => condition("False", Some("PullImageFail"), &format!("{error:#}")),
            };
            let _ = RUNNING.lock().map(|mut running| running.remove(&key));
            let told =
                retry(std::time::Duration::from_secs(10), async || kube.set_condition(&pod, outcome.clone()).await);
            told.await.unwrap_or_else(|error| warn!("cannot report the pull for {}: {error:#}", pod.id()));
        });
    }
    Ok(())
}

async fn pull(kubelet: &Kubelet, kube: &Kube, pod: &Pod, images: &str) -> Result<()> {
    let cri = Cri::new(kubelet.socket());
    for image in images.split_whitespace() {
        let image: ImageName = image.parse().map_err(anyhow::Error::msg)?;
        if image.ends_with(":latest") || cri.image(&image).await?.is_none() {
            cri.pull(&image, registry::login_of(kube, pod, &image).await).await?;
        }
    }
    Ok(())
}
