//! A client that keeps to one HTTP/2 connection. curl opens more once it has 100 streams.

use std::net::SocketAddr;
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use bytes::Bytes;
use futures_util::future::join_all;
use http::Request;
use http_body_util::{BodyExt, Empty};
use hyper::client::conn::http2::handshake;
use hyper_util::rt::{TokioExecutor, TokioIo};
use rustls::ClientConfig;
use tokio::net::TcpStream;
use tokio::runtime::Builder;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;

use super::PATIENCE;

/// Sends a GET `count` times at once. The thread ends with each reply's body.
pub fn get_over_http2(
    address: SocketAddr,
    tls: ClientConfig,
    path: &str,
    count: usize,
) -> JoinHandle<Vec<Bytes>> {
    let target = format!("https://localhost{path}");
    let bodies = async move {
        let connector = TlsConnector::from(Arc::new(tls));
        let stream = TcpStream::connect(address).await.unwrap();
        let secured = connector
            .with_alpn(vec![b"h2".to_vec()])
            .connect("localhost".try_into().unwrap(), stream);
        let (sender, driver) =
            handshake(TokioExecutor::new(), TokioIo::new(secured.await.unwrap()))
                .await
                .unwrap();
        tokio::spawn(driver);
        let get = async |_| {
            let request = Request::get(&target).body(Empty::<Bytes>::new()).unwrap();
            sender
                .clone()
                .send_request(request)
                .await
                .unwrap()
                .collect()
                .await
                .unwrap()
                .to_bytes()
        };
        join_all((0..count).map(get)).await
    };
    let runtime = Builder::new_current_thread().enable_all().build().unwrap();
    thread::spawn(move || {
        runtime
            .block_on(async { timeout(2 * PATIENCE, bodies).await })
            .expect("no replies came")
    })
}
