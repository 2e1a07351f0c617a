//! The checks of the addresses to listen on, and of a shim that has them already.

use std::io::{self, ErrorKind};
use std::net::TcpListener;
use std::path::Path;

use bytes::Bytes;
use http::Request;
use rustix::fs::Access;

use super::{Diagnoses, Grade};
use crate::cli::{connect, running};
use crate::config::{Listen, ServeSettings, UpstreamSettings};
use crate::consul::CallOptions;
use crate::proxy::HealthReport;
use crate::store::{OpenError, Store};

const CHECK: &str = "listen";

pub(super) async fn check_listeners(settings: &ServeSettings, found: &mut Diagnoses) {
    let has_tls = settings.tls_cert.is_some();
    let main = settings.listen.iter().map(|address| (address, has_tls));
    let mut running_shim = None;
    for (address, has_tls) in
        main.chain(settings.admin_listen.iter().map(|address| (address, false)))
    {
        match try_to_listen(address) {
            Ok(()) => found.ok(CHECK, format!("{address} can be listened on")),
            Err(error) if error.kind() == ErrorKind::AddrInUse => {
                let health = health_at(address, has_tls, &settings.consul).await;
                // A shim that asks for client certificates may not let this command in.
                let is_shims = health.is_some()
                    || has_tls && settings.tls_client_ca.is_some() && is_running(settings);
                match is_shims {
                    true => found.ok(CHECK, format!("a running shim listens on {address}")),
                    false => found.flag(
                        Grade::Warn,
                        CHECK,
                        format!("{address} is in use, and no shim answers there"),
                        "choose another address, or if that is the shim's systemd socket, see why its service fails",
                    ),
                }
                running_shim = running_shim.or(health);
            }
            Err(error) => found.flag(
                Grade::Fail,
                CHECK,
                format!("{address}: {error}"),
                "change --listen",
            ),
        }
    }
    for problem in running_shim.into_iter().flat_map(|health| health.problems) {
        found.flag(
            Grade::Warn,
            "running-shim",
            problem,
            "mend that, and reload or restart the shim",
        );
    }
}

fn try_to_listen(address: &Listen) -> io::Result<()> {
    match address {
        Listen::Tcp(address) => TcpListener::bind(address).map(drop),
        Listen::Unix(path) if std::os::unix::net::UnixStream::connect(path).is_ok() => {
            Err(ErrorKind::AddrInUse.into())
        }
        // Binding would replace the file.
        Listen::Unix(path) => {
            let dir = path
                .parent()
                .filter(|it| *it != Path::new(""))
                .unwrap_or(Path::new("."));
            Ok(rustix::fs::access(dir, Access::WRITE_OK)?)
        }
    }
}

/// No token is sent, so it does not matter whose certificate is there.
async fn health_at(
    address: &Listen,
    has_tls: bool,
    tls: &UpstreamSettings,
) -> Option<HealthReport> {
    let tls = UpstreamSettings {
        upstream_verify: false,
        ..tls.clone()
    };
    let pool = connect::pool(&running::address_of(address, has_tls), &tls).ok()?;
    let shim = connect::client(pool, &CallOptions::within(connect::COMMAND_TIMEOUT));
    let reply = shim
        .relay(Request::get("/_shim/health").body(Bytes::new()).ok()?)
        .await
        .ok()?;
    serde_json::from_slice(reply.0.body()).ok()
}

fn is_running(settings: &ServeSettings) -> bool {
    settings
        .state_dir()
        .is_ok_and(|dir| matches!(Store::inspect(&dir), Err(OpenError::Locked(_))))
}
