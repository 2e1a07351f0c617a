//! The checks that need no agent.

use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::fs::{Access, Mode};

use super::{Diagnoses, Grade};
use crate::config::{Listen, ServeSettings, tls};
use crate::host::{Kernel, Prober};
use crate::store::{OpenError, Store};

pub(super) fn check_settings(settings: &ServeSettings, found: &mut Diagnoses) {
    match settings
        .validate()
        .and_then(|()| settings.refuse_loop(&settings.listen))
    {
        Ok(()) => found.ok("settings", "consistent"),
        Err(error) => found.flag(Grade::Fail, "settings", error, "change that setting"),
    }
    for risk in settings.risks(settings.listen.iter().any(Listen::is_beyond_loopback)) {
        found.flag(
            Grade::Warn,
            "settings",
            risk,
            "make sure that this is meant",
        );
    }
    match tls::server(settings) {
        Ok(None) => {}
        Ok(Some(_)) => found.ok("listener-tls", "the certificate and its key load"),
        Err(error) => found.flag(
            Grade::Fail,
            "listener-tls",
            error,
            "correct --tls-cert, --tls-key or --tls-client-ca",
        ),
    }
}

pub(super) async fn check_ejecting(settings: &ServeSettings, found: &mut Diagnoses) {
    const CHECK: &str = "eject";
    let prober = Prober::new(Kernel, 0);
    match prober.listeners().await {
        _ if !settings.eject => found.ok(CHECK, "turned off by --eject"),
        Err(error) => found.flag(
            Grade::Warn,
            CHECK,
            format!("the host's listening sockets cannot be read, so no dead instance is noticed: {error}"),
            "allow AF_NETLINK in the unit's RestrictAddressFamilies, and load the kernel's tcp_diag and udp_diag",
        ),
        Ok(_) if !prober.is_on_this_host(&settings.consul.upstream) => found.flag(
            Grade::Warn,
            CHECK,
            "the agent is on another host, whose listening sockets the shim cannot see",
            "run the shim beside the agent and in its network, or set --eject=false",
        ),
        Ok(_) => found.ok(CHECK, "the host's listening sockets can be read"),
    }
}

pub(super) fn check_token_file(settings: &ServeSettings, found: &mut Diagnoses) {
    const CHECK: &str = "token-file";
    const FIX: &str = "give it to the shim's user, and chmod 600 it";
    let Some(path) = &settings.fallback_token_file else {
        return;
    };
    let Ok(file) = path.metadata() else { return };
    let mode = Mode::from_raw_mode(file.mode());
    // This command may run as root, and the state directory shows who the shim runs as.
    let state_dir = settings
        .state_dir()
        .ok()
        .and_then(|dir| dir.metadata().ok());
    let is_hidden_from_shim = state_dir.is_some_and(|shims| {
        shims.uid() != 0 && shims.uid() != file.uid() && !mode.contains(Mode::RGRP)
    });
    if mode.contains(Mode::ROTH) {
        found.flag(
            Grade::Warn,
            CHECK,
            format!("any user can read {path:?}, and that token can remove any service"),
            FIX,
        );
    } else if is_hidden_from_shim {
        found.flag(
            Grade::Warn,
            CHECK,
            format!("the owner of the state directory cannot read {path:?}"),
            FIX,
        );
    }
}

pub(super) fn check_state_dir(settings: &ServeSettings, found: &mut Diagnoses) {
    const CHECK: &str = "state-dir";
    let dir = match settings.state_dir() {
        Ok(dir) => dir,
        Err(error) => return found.flag(Grade::Fail, CHECK, error, "set --state-dir"),
    };
    let nearest = dir
        .ancestors()
        .find(|it| it.exists())
        .unwrap_or(Path::new("."));
    let is_writable =
        nearest.is_dir() && rustix::fs::access(nearest, Access::WRITE_OK | Access::EXEC_OK).is_ok();
    match Store::inspect(&dir) {
        Err(OpenError::Locked(_)) => found.ok(CHECK, format!("a running shim is using {dir:?}")),
        Err(OpenError::Io { path, cause })
            if path == dir && cause.kind() == ErrorKind::PermissionDenied =>
        {
            found.flag(
                Grade::Warn,
                CHECK,
                format!("this user cannot look into {dir:?}"),
                "run this as root, or as the shim's user",
            )
        }
        Err(error) => found.flag(Grade::Fail, CHECK, error, "do that, and run this again"),
        Ok(_) if !is_writable => found.flag(
            Grade::Fail,
            CHECK,
            format!("this user cannot write in {nearest:?}"),
            "run as the shim's user, or choose another --state-dir",
        ),
        Ok(None) => found.ok(CHECK, format!("{dir:?} will be set up at the first start")),
        Ok(Some(store)) => {
            let tables = store.tables();
            let entries = tables.ledger_entries();
            let pending = tables.queued().len();
            found.ok(
                CHECK,
                format!("{dir:?} has {entries} ledger entries and {pending} pending removals"),
            )
        }
    }
}
