//! Runs a test more than once: as a newer version would answer, or with the relay off.

use std::ops::Deref;

use crate::support::*;

/// Dereferences to the cluster.
pub struct Stage {
    pub consul: Consul,
    newer: Option<Double>,
}

impl Stage {
    pub fn new(consul: Consul, as_newer: bool) -> Self {
        let newer = as_newer.then(|| Double::to(&consul.net, consul.address));
        newer.iter().for_each(|double| double.script(newer_consul));
        Self { consul, newer }
    }

    /// The agent without the shim, and with the management token.
    pub fn alone(&self) -> Api {
        Api::at(
            self.newer
                .as_ref()
                .map_or(self.consul.address, |double| double.address),
        )
        .token(ROOT)
    }

    pub fn shim(&self, flags: &str) -> Shim {
        self.consul.shim_for(
            self.newer
                .as_ref()
                .map_or(self.consul.address, |double| double.address),
            flags,
        )
    }

    /// Asserts that the shim gives the agent's own answer to this deregister.
    #[track_caller]
    pub fn leaves_to_consul(&self, caller: &Api, id: &str) -> Message {
        let request = caller.deregistration(id);
        let (proxied, direct) = (caller.send(&request), self.alone().send(&request));
        assert_eq!(
            (proxied.status(), proxied.text()),
            (direct.status(), direct.text())
        );
        proxied
    }
}

impl Deref for Stage {
    type Target = Consul;

    fn deref(&self) -> &Consul {
        &self.consul
    }
}

/// `on_every_version!(acls_off, acls_on: first, second)` makes four tests of each function.
macro_rules! on_every_version {
    ($($mode:ident),+: $($test:ident),+ $(,)?) => {
        on_every_version!(@modes [$($mode),+] [$($test),+]);
    };
    (@modes [$($mode:ident),+] $tests:tt) => {
        $(mod $mode {
            mod real { on_every_version!(@tests $mode false $tests); }
            mod newer { on_every_version!(@tests $mode true $tests); }
        })+
    };
    (@tests $mode:ident $newer:literal [$($test:ident),+]) => {
        $(#[test]
        fn $test() {
            super::super::$test(crate::stage::Stage::new(crate::stage::$mode(), $newer));
        })+
    };
}

/// Runs these tests again, with hyper serving every request.
macro_rules! also_without_the_relay {
    ($($test:ident),+ $(,)?) => {
        mod without_the_relay {
            $(#[test]
            fn $test() {
                crate::support::RELAYS.set(false);
                super::$test();
                crate::support::RELAYS.set(true);
            })+
        }
    };
}

pub fn acls_off() -> Consul {
    Consul::start()
}

pub fn acls_on() -> Consul {
    Consul::with_acls()
}
