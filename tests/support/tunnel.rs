//! Ends TLS in front of an agent and offers no HTTP/2, as stunnel does.

use std::net::SocketAddr;
use std::sync::Arc;

use rustls::ServerConfig;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::oneshot;

use super::{Authority, Net};

pub struct TlsTunnel {
    pub address: SocketAddr,
    _stop: oneshot::Sender<()>,
}

impl TlsTunnel {
    pub fn to(net: &Net, agent: SocketAddr, authority: &Authority) -> Self {
        let (cert, key) = authority.issue();
        let (cert, key) = (
            CertificateDer::from_pem_file(cert).unwrap(),
            PrivateKeyDer::from_pem_file(key).unwrap(),
        );
        let config = ServerConfig::builder_with_provider(Arc::new(
            rustls::crypto::aws_lc_rs::default_provider(),
        ));
        let config = config
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_no_client_auth()
            .with_single_cert(vec![cert], key)
            .unwrap();
        let (address, acceptor) = (
            net.unused_address(),
            tokio_rustls::TlsAcceptor::from(Arc::new(config)),
        );
        let (listener, (_stop, stopped)) = (
            std::net::TcpListener::bind(address).unwrap(),
            oneshot::channel(),
        );
        listener.set_nonblocking(true).unwrap();
        let serve = async move {
            let listener = TcpListener::from_std(listener).unwrap();
            while let Ok((client, _)) = listener.accept().await {
                let handshake = acceptor.accept(client);
                tokio::spawn(async move {
                    tokio::io::copy_bidirectional(
                        &mut handshake.await?,
                        &mut TcpStream::connect(agent).await?,
                    )
                    .await
                });
            }
        };
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_io()
            .build()
            .unwrap();
        runtime.spawn(serve);
        std::thread::spawn(move || runtime.block_on(stopped));
        Self { address, _stop }
    }
}

/// Makes an agent reachable as `localhost`. It lasts as long as the test's process.
pub struct TcpTunnel {
    pub port: u16,
}

impl TcpTunnel {
    pub fn on_localhost(target: SocketAddr) -> Self {
        use std::net::{Shutdown, TcpListener, TcpStream};
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let port = listener.local_addr().unwrap().port();
        let copy = |from: &TcpStream, to: &TcpStream| {
            let (mut from, mut to) = (from.try_clone().unwrap(), to.try_clone().unwrap());
            to.set_nodelay(true).unwrap();
            std::thread::spawn(move || {
                (
                    std::io::copy(&mut from, &mut to),
                    to.shutdown(Shutdown::Both),
                )
            });
        };
        std::thread::spawn(move || {
            for (near, far) in listener
                .incoming()
                .filter_map(|it| it.ok().zip(TcpStream::connect(target).ok()))
            {
                copy(&near, &far);
                copy(&far, &near);
            }
        });
        Self { port }
    }
}
