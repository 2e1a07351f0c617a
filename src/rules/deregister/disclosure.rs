//! What a deregister's reply may tell. The shim looks with its own token, and remembers what others did,
//! so its status and header could show an instance that Consul would hide from the caller.

use std::collections::BTreeSet;

use super::elsewhere::may_search;
use super::own_call::OwnCall;
use crate::consul::Verdict;
use crate::model::{Instance, Key, Kind, NodeKey, NodeName};
use crate::rules::intent::{Intent, Origin};
use crate::rules::policy::{AgentStatus, Policy, Trust};
use crate::rules::report::{Action, Reason, Report};
use crate::store::{Fingerprint, Proof, Record, Tables};

/// These come out the same wherever the ID is.
const PUBLIC_REASONS: [Reason; 4] = [
    Reason::SeveralAgents,
    Reason::LookupFailed,
    Reason::OwnNodeUnknown,
    Reason::ImplicitNamespace,
];
/// The registrant's, the remover's, and those of a few more that have repeated the removal.
const MAX_ENTITLED_TOKENS: usize = 4;

/// An instance that a reply would tell of, as ACLs see it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Concerned {
    pub service: String,
    /// `None` for the upstream's node, whose agent shows a service to a token that may read no node.
    pub other_node: Option<NodeName>,
}

impl Concerned {
    /// `None` unless the instance has the caller's ID, or has that as its name.
    pub fn of(instance: &Instance, node: Option<&NodeName>, intent: &Intent) -> Option<Self> {
        let is_upstreams =
            intent.route.key == NodeKey::ThisAgent && node == intent.route.name.as_ref();
        let id = &intent.key.id;
        (instance.id == *id || instance.name == id.as_str()).then(|| Self {
            service: instance.name.clone(),
            other_node: node.filter(|_| !is_upstreams).cloned(),
        })
    }
}

/// What the shim is about to tell a caller that has not shown a right to the instance.
pub struct PendingReply<'a> {
    pub intent: &'a Intent,
    pub call: &'a OwnCall,
    pub report: &'a Report,
    /// Its status and body are what the caller's own call got.
    pub is_passed_through: bool,
    /// What the repair has read of.
    pub seen: &'a BTreeSet<Concerned>,
}

/// A reply that only some tokens may get.
pub struct Secret {
    pub about: BTreeSet<Concerned>,
    /// What the others get beside Consul's own answer: the report for an ID that is nowhere.
    pub public_report: Report,
}

/// `None` if anybody may have the reply as it is.
pub fn secret(
    reply: &PendingReply<'_>,
    policy: &Policy,
    status: &AgentStatus,
    tables: &Tables,
) -> Option<Secret> {
    let public_report = public_report(reply, policy, status);
    let is_public = reply.is_passed_through && reply.report.summary() == public_report.summary();
    // A refusal shows that the agent has restarted with ACLs since the shim last asked.
    let is_refused = matches!(
        reply.call.verdict(),
        Some(Verdict::Denied | Verdict::DeadToken)
    );
    if is_public || status.acls_are_off && !is_refused {
        return None;
    }
    let mut about = reply.seen.clone();
    about.extend(remembered(tables, &reply.intent.key));
    let is_rescued_on_trust = policy.trust == Trust::Any
        && status.has_fallback_token
        && reply.call.verdict() == Some(Verdict::DeadToken)
        && about.iter().all(|concerned| concerned.other_node.is_none());
    if is_rescued_on_trust {
        return None;
    }
    if about.is_empty() {
        // Only catch-all rules apply to the empty names.
        about.insert(Concerned {
            service: String::new(),
            other_node: Some(NodeName::default()),
        });
    }
    Some(Secret {
        about,
        public_report,
    })
}

/// Whether the records show that Consul has let this token write an instance with this ID.
pub fn has_had_a_right(tables: &Tables, key: &Key, token: Fingerprint) -> bool {
    let shows_it = |record: &Record| {
        let proven = record
            .removal
            .iter()
            .filter(|removal| removal.proof != Proof::CallersToken);
        record.registrant() == Some(token)
            || proven
                .into_iter()
                .any(|removal| removal.token == Some(token))
            || record
                .state
                .iter()
                .any(|state| state.entitled.contains(&token))
    };
    let mut services_of_check = tables
        .records
        .indexed_under(key)
        .filter(|_| key.kind == Kind::Check);
    tables
        .records
        .on_any_node(key)
        .any(|(_, record)| shows_it(record))
        || services_of_check.any(|(_, service)| service.registrant() == Some(token))
}

/// The tokens to note in the record of a removal. A repeat then gets its 200 even if
/// its token has died meanwhile, when Consul can no longer say what that token may read.
pub fn entitled(record: &Record, remover: Option<Fingerprint>) -> Vec<Fingerprint> {
    let earlier = record.state.iter().flat_map(|state| state.entitled.clone());
    let mut tokens = Vec::new();
    for token in record
        .registrant()
        .into_iter()
        .chain(earlier)
        .chain(remover)
    {
        if !tokens.contains(&token) && tokens.len() < MAX_ENTITLED_TOKENS {
            tokens.push(token);
        }
    }
    tokens
}

/// The instances in the shim's own records that have the caller's ID, or have it as their name.
fn remembered(tables: &Tables, key: &Key) -> Vec<Concerned> {
    let mut concerned = Vec::new();
    for (found, record) in tables
        .records
        .on_any_node(key)
        .chain(tables.records.indexed_under(key))
    {
        let other_node = match &found.node {
            NodeKey::Node(name) => Some(name.clone()),
            NodeKey::ThisAgent => None,
        };
        let instances = [
            record.instance.as_ref(),
            record.to_be_removed().or(record.instance.as_ref()),
        ];
        for service in
            instances.map(|instance| instance.map(|it| it.name.clone()).unwrap_or_default())
        {
            if found.id == key.id || service == key.id.as_str() {
                concerned.push(Concerned {
                    service,
                    other_node: other_node.clone(),
                });
            }
        }
    }
    concerned
}

fn public_report(reply: &PendingReply<'_>, policy: &Policy, status: &AgentStatus) -> Report {
    let mut public = Report::default();
    public
        .actions
        .extend(reply.report.actions.get(&Action::Partial));
    public.skipped.extend(
        PUBLIC_REASONS
            .iter()
            .filter(|reason| reply.report.skipped.contains(reason)),
    );
    if public.actions.is_empty() && public.skipped.is_empty() {
        public
            .skipped
            .extend(reason_for_an_unknown_id(reply, policy, status));
    }
    public
}

/// It depends on the settings and on Consul's own answer, and on nothing that the shim has found.
fn reason_for_an_unknown_id(
    PendingReply { intent, call, .. }: &PendingReply<'_>,
    policy: &Policy,
    status: &AgentStatus,
) -> Option<Reason> {
    let is_sought =
        matches!(intent.origin, Origin::AgentCall { .. }) && intent.key.kind == Kind::Service;
    match call.verdict() {
        Some(Verdict::DeadToken) if !status.has_fallback_token => Some(Reason::FallbackTokenFile),
        Some(Verdict::DeadToken) if intent.caller.token.is_none() => Some(Reason::NoToken),
        Some(Verdict::DeadToken) => Some(Reason::NotRegistrant),
        _ if !is_sought => None,
        Some(Verdict::Unknown | Verdict::Unaddressable)
            if status.agent_is_unloaded && !intent.is_forwarded() =>
        {
            Some(Reason::Reloading)
        }
        None => Some(Reason::NoProof),
        Some(Verdict::Unknown | Verdict::Unaddressable) => {
            match may_search(policy, intent.is_forwarded()) {
                Err(reason) => Some(reason),
                Ok(()) if status.sees_all => Some(Reason::NotFound),
                Ok(()) => Some(Reason::PartialView),
            }
        }
        Some(_) => None,
    }
}
