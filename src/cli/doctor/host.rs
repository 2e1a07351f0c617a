//! The checks that need no agent.

use std::io::ErrorKind;
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use rustix::fs::{Access, Mode};

use super::{Findings, Status};
use crate::config::{Listen, ServeSettings, tls};
use crate::store::{OpenError, Store};

pub(super) fn check_settings(settings: &ServeSettings, found: &mut Findings) {
    match settings.validate().and_then(|()| settings.refuse_loop(&settings.listen)) {
        Ok(()) => found.ok("settings", "consistent"),
        Err(error) => found.flag(Status::Fail, "settings", error, "change that setting"),
    }
    for risk in settings.risks(settings.listen.iter().any(Listen::is_beyond_loopback)) {
        found.flag(Status::Warn, "settings", risk, "make sure that this is meant");
    }
    if let (Some(cert), Some(key)) = (&settings.tls_cert, &settings.tls_key) {
        match tls::server(cert, key, settings.tls_client_ca.as_deref()) {
            Ok(_) => found.ok("listener-tls", "the certificate and its key load"),
            Err(error) => {
                found.flag(Status::Fail, "listener-tls", error, "correct --tls-cert, --tls-key or --tls-client-ca")
            }
        }
    }
}

pub(super) fn check_listener(address: &Listen, found: &mut Findings) {
    let usable = match address {
        Listen::Tcp(address) => TcpListener::bind(address).map(drop),
        // Binding would replace the file.
        Listen::Unix(path) => {
            let dir = path.parent().filter(|it| *it != Path::new("")).unwrap_or(Path::new("."));
            rustix::fs::access(dir, Access::WRITE_OK).map_err(Into::into)
        }
    };
    match usable {
        Ok(()) => found.ok("listen", format!("{address} can be listened on")),
        Err(error) if error.kind() == ErrorKind::AddrInUse => found.flag(
            Status::Warn,
            "listen",
            format!("{address} is in use"),
            "change --listen, unless that is the shim or its systemd socket",
        ),
        Err(error) => found.flag(Status::Fail, "listen", format!("{address}: {error}"), "change --listen"),
    }
}

pub(super) fn check_token_file(path: &Path, found: &mut Findings) {
    if path.metadata().is_ok_and(|it| it.permissions().mode() & Mode::ROTH.bits() != 0) {
        let detail = format!("any user can read {path:?}, and that token can remove any service");
        found.flag(Status::Warn, "token-file", detail, "give it to the shim's user, and chmod 600 it");
    }
}

pub(super) fn check_state_dir(settings: &ServeSettings, found: &mut Findings) {
    const CHECK: &str = "state-dir";
    let dir = match settings.state_dir() {
        Ok(dir) => dir,
        Err(error) => return found.flag(Status::Fail, CHECK, error, "set --state-dir"),
    };
    let nearest = dir.ancestors().find(|it| it.exists()).unwrap_or(Path::new("."));
    let is_writable = nearest.is_dir() && rustix::fs::access(nearest, Access::WRITE_OK | Access::EXEC_OK).is_ok();
    match Store::inspect(&dir) {
        Err(OpenError::Locked(_)) => found.flag(
            Status::Warn,
            CHECK,
            format!("a running shim is using {dir:?}"),
            "nothing, unless a second shim is meant to use it",
        ),
        Err(error) => found.flag(Status::Fail, CHECK, error, "do that, and run this again"),
        Ok(_) if !is_writable => found.flag(
            Status::Fail,
            CHECK,
            format!("this user cannot write in {nearest:?}"),
            "run as the shim's user, or choose another --state-dir",
        ),
        Ok(None) => found.ok(CHECK, format!("{dir:?} will be set up at the first start")),
        Ok(Some(store)) => {
            let tables = store.tables();
            let (entries, pending) = (tables.ledger.len(), tables.pending.len());
            found.ok(CHECK, format!("{dir:?} has {entries} ledger entries and {pending} pending removals"))
        }
    }
}
