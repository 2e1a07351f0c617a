//! Which token a call to Consul carries.

use std::collections::BTreeSet;
use std::time::Duration;

use tokio::time::Instant;

use super::Engine;
use crate::consul::Token;
use crate::rules::Caller;
use crate::rules::life::absence::LONGEST_RELOAD;
use crate::store::{Fingerprint, Proof, QueuedRemoval};

/// A caller's token is kept for a queued removal until any reload must have ended.
const TOKEN_KEPT_FOR: Duration = LONGEST_RELOAD.saturating_add(Duration::from_secs(60));

impl Engine {
    /// `origin` is the client's address and certificate, which with the token tell owners apart.
    pub fn caller(&self, token: Option<&Token>, origin: &[u8]) -> Caller {
        let owner = self
            .store
            .fingerprint(&[token.map_or(&[][..], Token::expose), origin]);
        Caller {
            token: self.fingerprint(token),
            owner: Some(owner),
            ..Caller::default()
        }
    }

    pub fn fingerprint(&self, token: Option<&Token>) -> Option<Fingerprint> {
        token.map(|token| self.store.fingerprint(&[token.expose()]))
    }

    pub(in crate::engine) fn keep_token(&self, token: &Token) {
        let fingerprint = self.store.fingerprint(&[token.expose()]);
        self.kept_tokens
            .lock()
            .insert(fingerprint, (token.clone(), Instant::now()));
    }

    /// The token that a removal with this proof is sent with.
    pub(in crate::engine) fn token_for(
        &self,
        proof: Proof,
        callers: Option<Fingerprint>,
    ) -> Option<Token> {
        match proof {
            // If ACLs have come on since, that proof gives no right to the fallback token.
            Proof::AclsOff => None,
            Proof::CallersToken => self
                .kept_tokens
                .lock()
                .get(&callers?)
                .map(|(token, _)| token.clone()),
            Proof::Accepted | Proof::Ledger => self.cluster.fallback_token(),
        }
    }

    /// The token of that removal's caller, if the shim has none of its own that sees the cluster.
    pub fn token_in_place_of_fallback(&self, removal: &QueuedRemoval) -> Option<Token> {
        self.token_for(Proof::CallersToken, removal.token)
            .filter(|_| removal.proof == Proof::CallersToken && !self.cluster.sees_all())
    }

    /// Whether the shim can still send what that removal's caller sent as its token.
    pub(in crate::engine) fn has_callers_token(&self, removal: &QueuedRemoval) -> bool {
        removal
            .token
            .is_none_or(|token| self.kept_tokens.lock().contains_key(&token))
    }

    pub(super) fn forget_unneeded_tokens(&self) {
        // A reload that has failed ends only with the next one.
        let is_unloaded = self.agents.upstream().is_unloaded;
        let mut kept = self.kept_tokens.lock();
        if !kept.is_empty() {
            let needed: BTreeSet<_> = self.read(|it| {
                it.queued()
                    .filter_map(|(_, key)| it.removal(key)?.token)
                    .collect()
            });
            kept.retain(|fingerprint, (_, since)| {
                needed.contains(fingerprint) && (since.elapsed() < TOKEN_KEPT_FOR || is_unloaded)
            });
        }
    }
}
