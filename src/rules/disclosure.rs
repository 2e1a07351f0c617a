//! What a deregister's reply may tell. The shim looks with its own token, and remembers what others did,
//! so its status and header could show an instance that Consul would hide from the caller.

use std::collections::BTreeSet;

use super::facts::{Fact, Value};
use super::intent::{Intent, Origin};
use super::policy::{CatalogFallback, Trust};
use super::progress::{Answer, Evidence, Progress};
use super::report::{Action, Reason, Report};
use super::situation::Situation;
use crate::consul::{Check, Verdict};
use crate::model::{Instance, Key, Kind, NodeKey, NodeName};
use crate::store::{Change, Fingerprint, Proof};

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

/// A reply that only some tokens may get.
pub struct Secret {
    pub about: BTreeSet<Concerned>,
    /// What the others get beside Consul's own answer: the report for an ID that is nowhere.
    pub public_report: Report,
}

/// `None` if the caller may have its reply as it is. `seen` is what [`shown_by`] has found in the repair's reads.
pub fn secret(s: &Situation, p: &Progress, seen: &BTreeSet<Concerned>) -> Option<Secret> {
    let public_report = public_report(s, p);
    let is_public = matches!(p.answer, Answer::Consuls | Answer::MemberDead)
        && p.report.summary() == public_report.summary();
    // A refusal shows that the agent has restarted with ACLs since the shim last asked.
    let is_refused = matches!(
        s.facts.own_verdict(),
        Some(Verdict::Denied | Verdict::DeadToken)
    );
    if is_public || s.standing.acls_are_off && !is_refused || has_shown_right(s, p) {
        return None;
    }
    let mut about: BTreeSet<Concerned> = seen.iter().cloned().chain(remembered(s)).collect();
    let is_rescued_on_trust = s.policy.trust == Trust::Any
        && s.standing.has_fallback_token
        && s.facts.own_verdict() == Some(Verdict::DeadToken)
        && about.iter().all(|it| it.other_node.is_none());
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

/// The instances in a fact that have the caller's ID, or have it as their name.
pub fn shown_by(fact: &Fact, intent: &Intent) -> Vec<Concerned> {
    let (Fact::Whole(value) | Fact::Filtered(value)) = fact else {
        return Vec::new();
    };
    let id = &intent.key.id;
    let on = |node: Option<&NodeName>, instance: &Instance| {
        let is_upstreams =
            intent.site.home == NodeKey::ThisAgent && node == intent.site.node.as_ref();
        let concerned = Concerned {
            service: instance.name.clone(),
            other_node: node.filter(|_| !is_upstreams).cloned(),
        };
        (instance.id == *id || instance.name == id.as_str()).then_some(concerned)
    };
    let here = intent.site.node.as_ref();
    match value {
        Value::Nodes(nodes) => {
            let rows = nodes
                .iter()
                .flat_map(|node| node.services.iter().map(move |row| (node, row)));
            rows.filter_map(|(node, row)| on(Some(&node.name), &row.instance))
                .collect()
        }
        Value::Instances(checks) => checks.iter().filter_map(|check| on(here, check)).collect(),
        Value::Checks(checks) if intent.key.kind == Kind::Check => checks
            .iter()
            .filter_map(Check::as_instance)
            .filter_map(|check| on(here, &check))
            .collect(),
        other => other
            .rows()
            .into_iter()
            .filter_map(|row| on(here, &row.instance))
            .collect(),
    }
}

/// Notes in each record of a removal the tokens that had a right to it. A repeat then gets its 200 even if
/// its token has died meanwhile, when Consul can no longer say what that token may read.
pub fn remember_rights(s: &Situation, p: &Progress, changes: &mut [Change]) {
    let callers = s
        .intent
        .caller
        .token
        .filter(|_| !s.standing.acls_are_off && has_shown_right(s, p));
    for change in changes {
        let Change::History(key, Some(record)) = change else {
            continue;
        };
        if !record.is_removal() {
            continue;
        }
        let registrants = s.tables.ledger.get(key).and_then(|entry| entry.token);
        let earlier = s
            .tables
            .history
            .get(key)
            .into_iter()
            .flat_map(|earlier| earlier.entitled.clone());
        for token in registrants.into_iter().chain(earlier).chain(callers) {
            if !record.entitled.contains(&token) && record.entitled.len() < MAX_ENTITLED_TOKENS {
                record.entitled.push(token);
            }
        }
    }
}

/// Whether Consul has let the caller's token write an instance with this ID, now or earlier.
fn has_shown_right(s: &Situation, p: &Progress) -> bool {
    let (key, tables) = (&s.intent.key, s.tables);
    let is_callers = |token: Option<Fingerprint>| token.is_some() && token == s.intent.caller.token;
    // A dry run has only pretended that Consul accepted its removals.
    let has_removed =
        !s.policy.dry_run && p.targets.iter().any(|it| it.evidence == Evidence::Accepted);
    let services_of_check = tables
        .ledger
        .indexed_under(key)
        .filter(|_| key.kind == Kind::Check);
    s.facts.own_verdict() == Some(Verdict::Accepted)
        || has_removed
        || tables
            .ledger
            .on_any_node(key)
            .chain(services_of_check)
            .any(|(_, entry)| is_callers(entry.token))
        || tables
            .pending
            .on_any_node(key)
            .any(|(_, it)| it.proof != Proof::CallersToken && is_callers(it.token))
        || tables
            .history
            .on_any_node(key)
            .any(|(_, it)| it.entitled.iter().any(|token| is_callers(Some(*token))))
}

/// The instances in the shim's own records that have the caller's ID, or have it as their name.
fn remembered<'a>(s: &'a Situation) -> impl Iterator<Item = Concerned> + 'a {
    let (key, tables) = (&s.intent.key, s.tables);
    let history = tables
        .history
        .on_any_node(key)
        .chain(tables.history.indexed_under(key));
    let history = history.map(|(key, record)| (key, record.instance.as_ref()));
    let queued = tables
        .pending
        .on_any_node(key)
        .map(|(key, pending)| (key, pending.instance.as_ref()));
    let registered = tables
        .ledger
        .get(key)
        .map(|entry| (key, Some(&entry.instance)));
    history.chain(queued).chain(registered).filter_map(
        |(found, instance): (&Key, Option<&Instance>)| {
            let service = instance.map(|it| it.name.clone()).unwrap_or_default();
            let other_node = if let NodeKey::Node(name) = &found.home {
                Some(name.clone())
            } else {
                None
            };
            (found.id == key.id || service == key.id.as_str()).then_some(Concerned {
                service,
                other_node,
            })
        },
    )
}

fn public_report(s: &Situation, p: &Progress) -> Report {
    let mut report = Report {
        actions: p
            .report
            .actions
            .iter()
            .copied()
            .filter(|it| *it == Action::Partial)
            .collect(),
        skipped: PUBLIC_REASONS
            .into_iter()
            .filter(|it| p.report.skipped.contains(it))
            .collect(),
        ..Report::default()
    };
    if report.actions.is_empty() && report.skipped.is_empty() {
        report.skipped.extend(reason_for_an_unknown_id(s));
    }
    report
}

/// It depends on the settings and on Consul's own answer, and on nothing that the shim has found.
fn reason_for_an_unknown_id(s: &Situation) -> Option<Reason> {
    let is_sought =
        matches!(s.intent.origin, Origin::AgentCall { .. }) && s.intent.key.kind == Kind::Service;
    match &s.facts.own_call {
        Some(Ok(Verdict::DeadToken)) if !s.standing.has_fallback_token => {
            Some(Reason::FallbackTokenFile)
        }
        Some(Ok(Verdict::DeadToken)) if s.intent.caller.token.is_none() => Some(Reason::NoToken),
        Some(Ok(Verdict::DeadToken)) => Some(Reason::NotRegistrant),
        _ if !is_sought => None,
        None | Some(Err(_)) => Some(Reason::NoProof),
        Some(Ok(Verdict::Unknown | Verdict::Unaddressable)) => {
            Some(match s.policy.catalog_fallback {
                CatalogFallback::Off => Reason::CatalogFallback,
                _ if s.intent.is_forwarded() => Reason::NotFound,
                CatalogFallback::OwnNode => Reason::CatalogFallback,
                CatalogFallback::All if s.standing.sees_all => Reason::NotFound,
                CatalogFallback::All => Reason::PartialView,
            })
        }
        Some(Ok(_)) => None,
    }
}
