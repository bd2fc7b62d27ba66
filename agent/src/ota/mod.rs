//! Changes that arrive by themselves: signed bundles, the channel that offers them, and when they may start.

pub mod bundle;
pub mod channel;
pub mod drift;
pub mod pack;
pub mod piece;
pub mod report;
pub mod seen;
pub mod signature;
pub mod status;
pub mod timing;
