//! Ends the connections of another process.

use std::net::{Shutdown, TcpStream};

use anyhow::{Context, Result};
use procfs::process::{FDTarget, Process};
use rustix::{
    net::sockopt::socket_acceptconn,
    process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open},
};

use super::etcd::OWN_ADDRESS;

/// The TCP sockets that a process has on a local port, the listening ones among them.
pub fn on_port(pid: u32, port: u16) -> Result<Vec<TcpStream>> {
    borrow(pid, |socket| socket.local_addr().is_ok_and(|address| address.port() == port))
}

pub fn is_listening(pid: u32, port: u16) -> Result<bool> {
    Ok(on_port(pid, port)?.iter().any(|socket| socket_acceptconn(socket) == Ok(true)))
}

/// Makes a process connect anew to whatever it calls on these ports.
pub fn cut_calls(pid: u32, ports: &[u16]) -> Result<()> {
    for socket in borrow(pid, |socket| socket.peer_addr().is_ok_and(|address| ports.contains(&address.port())))? {
        let _ = socket.shutdown(Shutdown::Both);
    }
    Ok(())
}

fn borrow(pid: u32, is_wanted: impl Fn(&TcpStream) -> bool) -> Result<Vec<TcpStream>> {
    let borrow = || -> Result<Vec<TcpStream>> {
        let process = pidfd_open(Pid::from_raw(pid.cast_signed()).context("no such process")?, PidfdFlags::empty())?;
        let mut sockets = Vec::new();
        for entry in
            Process::new(pid.cast_signed())?.fd()?.flatten().filter(|it| matches!(it.target, FDTarget::Socket(_)))
        {
            match pidfd_getfd(&process, entry.fd, PidfdGetfdFlags::empty()) {
                Err(rustix::io::Errno::BADF) => {}
                socket => sockets.push(TcpStream::from(socket?)),
            }
            sockets.pop_if(|socket| !is_wanted(socket));
        }
        Ok(sockets)
    };
    borrow().with_context(|| {
        format!("cannot reach the sockets of process {pid}, which takes Linux 5.6 and the right to trace it")
    })
}

/// What the process has sent still arrives. After this, nothing more does, except to quanty.
pub fn cut_clients(pid: u32, port: u16) -> Result<()> {
    for socket in on_port(pid, port)? {
        if socket.peer_addr().is_ok_and(|peer| peer.ip().to_canonical() != OWN_ADDRESS) {
            // This fails only on a connection that has just ended.
            let _ = socket.shutdown(Shutdown::Both);
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::{
        io::{Read, Write},
        net::TcpListener,
    };

    use super::*;

    #[test]
    fn only_a_listening_socket_counts_as_listening() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        assert!(is_listening(std::process::id(), listener.local_addr().unwrap().port()).unwrap());
        assert!(!is_listening(std::process::id(), client.local_addr().unwrap().port()).unwrap());
    }

    #[test]
    fn a_client_gets_what_was_sent_before_the_cut_and_nothing_after() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let mut client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let (mut server, _) = listener.accept().unwrap();
        server.write_all(b"early").unwrap();
        cut_clients(std::process::id(), listener.local_addr().unwrap().port()).unwrap();
        assert!(server.write_all(b"late").is_err());
        let mut received = String::new();
        client.read_to_string(&mut received).unwrap();
        assert_eq!(received, "early");
    }
}
