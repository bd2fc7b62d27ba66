//! One DNS query over UDP, to learn whether a server resolves a name.

use std::{
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use tokio::net::UdpSocket;

use super::within;

const TIMEOUT: Duration = Duration::from_millis(500);
/// An id, the flag that asks for recursion, and a count of one question.
const HEADER: [u8; 12] = [0x71, 0x79, 1, 0, 0, 1, 0, 0, 0, 0, 0, 0];
const TYPE_A: u8 = 1;
const TYPE_AAAA: u8 = 28;
const CLASS_IN: u8 = 1;

/// Fails unless `server` answers with an address of its own IP family for `name`.
pub async fn check_resolves(server: SocketAddr, name: &str) -> Result<()> {
    let exchange = async {
        let (local, record_type): (SocketAddr, u8) = match server {
            SocketAddr::V4(_) => ((Ipv4Addr::UNSPECIFIED, 0).into(), TYPE_A),
            SocketAddr::V6(_) => ((Ipv6Addr::UNSPECIFIED, 0).into(), TYPE_AAAA),
        };
        let mut query = HEADER.to_vec();
        for label in name.trim_end_matches('.').split('.') {
            query.push(u8::try_from(label.len())?);
            query.extend(label.as_bytes());
        }
        query.extend([0, 0, record_type, 0, CLASS_IN]);

        let socket = UdpSocket::bind(local).await?;
        socket.connect(server).await?;
        socket.send(&query).await?;
        let mut reply = [0; 512];
        let length = socket.recv(&mut reply).await?;
        ensure!(length >= HEADER.len() && reply[..2] == HEADER[..2], "its reply is not valid");
        let response_code = reply[3] & 0x0f;
        let answer_count = u16::from_be_bytes([reply[6], reply[7]]);
        ensure!(response_code == 0 && answer_count > 0, "it replies with code {response_code} and no address");
        Ok(())
    };
    within(TIMEOUT, exchange).await.with_context(|| format!("the DNS server {server} does not resolve {name}"))
}
