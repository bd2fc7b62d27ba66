//! The pod conditions through which a controller and a node agree on a DaemonSet's upgrade.

pub const NEEDS_UPGRADE: &str = "PodNeedUpgrade";
pub const IMAGE_READY: &str = "PodImageReady";
/// quanty's own. Its message has the images of the pod's successor, with spaces between them.
pub const NEXT_IMAGES: &str = "quanty.io/NextImages";
/// In the message of the first two, before the hash of the DaemonSet's newest revision.
pub const REVISION_PREFIX: &str = "controllerrevision: ";
pub const REVISION_LABEL: &str = "controller-revision-hash";
