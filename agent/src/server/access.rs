//! Who may call what.

use std::{
    net::IpAddr,
    path::{Path, PathBuf},
};

use anyhow::{Result, anyhow};
use axum::{
    extract::{Request, State},
    http::{StatusCode, header, uri::Authority},
    middleware::Next,
    response::{IntoResponse, Response},
};
use quanty_api::ChangeStatus;
use sha2::{Digest, Sha256};

use super::problem::Problem;
use crate::{
    host::disk::{self, Attributes},
    settings,
};

#[derive(Clone, Copy, PartialEq)]
pub enum Caller {
    /// On the Unix socket.
    Root,
    /// On the TCP port, which every host-network pod can reach.
    Loopback,
    /// On the port that `yurthub_listen` opens.
    YurtHub,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Access {
    Anyone,
    Token,
    /// As `Token`, but open on the port that `yurthub_listen` opens.
    YurtHub,
    Root,
}

impl Caller {
    pub(super) fn view(self, change: ChangeStatus) -> ChangeStatus {
        if self == Self::Root { change } else { change.without_logs() }
    }
}

fn token_file() -> PathBuf {
    Path::new(settings::DIRECTORY).join("token")
}

pub fn create_token() -> Result<()> {
    if token_file().exists() {
        return Ok(());
    }
    let mut secret = [0; 32];
    getrandom::fill(&mut secret).map_err(|error| anyhow!("cannot make a token: {error}"))?;
    let group = nix::unistd::Group::from_name("quanty")?.map_or(0, |group| group.gid.as_raw());
    let attributes = Attributes { owner: Some((0, group)), ..Attributes::with_mode(0o640) };
    disk::write_as(&token_file(), format!("{}\n", hex::encode(secret)).as_bytes(), &attributes)
}

/// The file is read each time, so that a new token counts at once.
fn has_token(request: &Request) -> bool {
    let expected = disk::read_text(&token_file()).ok().flatten().unwrap_or_default();
    let offered = request.headers().get(header::AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
    offered.is_some_and(|(scheme, token)| {
        // Comparing hashes takes a time that says nothing about the token.
        scheme.eq_ignore_ascii_case("bearer")
            && !expected.trim().is_empty()
            && Sha256::digest(token.trim()) == Sha256::digest(expected.trim())
    })
}

/// A browser on the node sends an origin, or the name of a site that has pointed itself at loopback.
fn is_from_web_page(request: &Request) -> bool {
    let host = request.headers().get(header::HOST).and_then(|it| Authority::try_from(it.as_bytes()).ok());
    let is_local = |host: &str| host == "localhost" || host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok();
    request.headers().contains_key(header::ORIGIN) || host.is_some_and(|it| !is_local(it.host()))
}

pub async fn guard(State((caller, access)): State<(Caller, Access)>, request: Request, next: Next) -> Response {
    if caller == Caller::Root || access == Access::Anyone {
        next.run(request).await
    } else if caller == Caller::YurtHub {
        let refusal = || Problem::new(StatusCode::FORBIDDEN, "a web page may not use this port".into());
        if is_from_web_page(&request) { refusal().into_response() } else { next.run(request).await }
    } else if !has_token(&request) {
        let detail = format!("send `Authorization: Bearer` with the token in {}", token_file().display());
        ([(header::WWW_AUTHENTICATE, "Bearer")], Problem::new(StatusCode::UNAUTHORIZED, detail)).into_response()
    } else if access == Access::Root {
        let detail = "the token only decides when; this takes root, through quantyctl or /run/quanty/api.sock";
        Problem::new(StatusCode::FORBIDDEN, detail.into()).into_response()
    } else {
        next.run(request).await
    }
}
