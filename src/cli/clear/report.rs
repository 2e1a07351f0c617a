//! Prints a plan, or what came of it.

use std::collections::BTreeMap;
use std::error::Error;

use serde::Serialize;
use serde_json::value::RawValue;

use crate::cli::output;
use crate::engine::batch::{ItemResult, RemoveAt};
use crate::triggers::commands::Plan;

const RESULTS: [&str; 7] = [
    "planned",
    "removed",
    "queued",
    "changed",
    "unaddressable",
    "failed",
    "interrupted",
];

#[derive(Serialize)]
struct JsonReport<'a> {
    applied: bool,
    instances: Vec<InstanceLine<'a>>,
    nodes: Vec<NodeLine<'a>>,
    out_of_sync: Vec<OutOfSyncLine<'a>>,
    warnings: &'a [String],
    not_examined: &'a [String],
    unreachable_agents: Vec<AgentLine<'a>>,
    /// Instances and nodes by result, with every result present.
    summary: BTreeMap<&'static str, usize>,
}

#[derive(Serialize)]
struct InstanceLine<'a> {
    node: &'a str,
    id: &'a str,
    service: &'a str,
    tags: &'a [String],
    reason: &'static str,
    remove_at: RemoveAt,
    #[serde(flatten)]
    result: ResultFields<'a>,
    definition: Option<&'a RawValue>,
}

#[derive(Serialize)]
struct OutOfSyncLine<'a> {
    node: &'a str,
    id: &'a str,
    service: &'a str,
    detail: String,
}

#[derive(Serialize)]
struct AgentLine<'a> {
    node: &'a str,
    error: &'a str,
}

#[derive(Serialize)]
struct NodeLine<'a> {
    node: &'a str,
    #[serde(flatten)]
    result: ResultFields<'a>,
}

#[derive(Serialize)]
struct ResultFields<'a> {
    result: &'static str,
    detail: Option<&'a str>,
}

impl<'a> From<&'a ItemResult> for ResultFields<'a> {
    fn from(outcome: &'a ItemResult) -> Self {
        let (result, detail) = match outcome {
            ItemResult::Planned => ("planned", None),
            ItemResult::Removed => ("removed", None),
            ItemResult::Changed(how) => ("changed", Some(*how)),
            ItemResult::Queued => (
                "queued",
                Some(
                    "its agent will remove it within 90 s; until then, register this ID only through a shim",
                ),
            ),
            ItemResult::Unaddressable => (
                "unaddressable",
                Some("Consul's API cannot address this ID, and ACLs hide part of the agent's list"),
            ),
            ItemResult::Failed(cause) => ("failed", Some(cause.as_str())),
            ItemResult::Interrupted => ("interrupted", None),
        };
        Self { result, detail }
    }
}

impl ResultFields<'_> {
    fn text(&self) -> String {
        self.detail.map_or(self.result.to_owned(), |detail| {
            format!("{}: {detail}", self.result)
        })
    }
}

/// Prints JSON if it is given the `definitions` of the plan's instances.
pub fn print(
    plan: &Plan,
    applied: bool,
    definitions: Option<&[Box<RawValue>]>,
) -> Result<(), Box<dyn Error>> {
    let count = |result: &'static str| {
        (
            result,
            plan.results()
                .filter(|it| ResultFields::from(*it).result == result)
                .count(),
        )
    };
    let report = JsonReport {
        applied,
        instances: plan
            .items
            .iter()
            .enumerate()
            .map(|(place, item)| InstanceLine {
                node: item.node.name.as_str(),
                id: item.entry.instance.id.as_str(),
                service: &item.entry.instance.name,
                tags: &item.entry.tags,
                reason: item.finding.name(),
                remove_at: item.remove_at(),
                result: (&item.result).into(),
                definition: definitions.and_then(|all| all.get(place)).map(Box::as_ref),
            })
            .collect(),
        nodes: plan
            .nodes
            .iter()
            .map(|(node, outcome)| NodeLine {
                node: node.name.as_str(),
                result: outcome.into(),
            })
            .collect(),
        out_of_sync: plan
            .out_of_sync
            .iter()
            .map(|found| OutOfSyncLine {
                node: found.node.as_str(),
                id: found.instance.id.as_str(),
                service: &found.instance.name,
                detail: found.how.to_string(),
            })
            .collect(),
        warnings: &plan.warnings,
        not_examined: &plan.not_examined,
        unreachable_agents: plan
            .unreachable
            .iter()
            .map(|(node, error)| AgentLine {
                node: node.as_str(),
                error,
            })
            .collect(),
        summary: RESULTS.map(count).into(),
    };
    if definitions.is_some() {
        return output::print_json(&report);
    }
    let unreachable = report
        .unreachable_agents
        .iter()
        .map(|it| format!("the agent of {}: {}", it.node, it.error));
    let unexamined = unreachable
        .chain(plan.not_examined.clone())
        .map(|it| format!("  {}\n", output::escape(&it)));
    let unexamined: String = unexamined.collect();
    let heading = if unexamined.is_empty() {
        ""
    } else {
        "\nNot examined:\n"
    };
    let removals = render(&report);
    let out_of_sync = render_out_of_sync(&report);
    output::print(&format!("{removals}{out_of_sync}{heading}{unexamined}"))?;
    plan.warnings
        .iter()
        .for_each(|warning| output::complain(&format!("warning: {warning}")));
    Ok(())
}

fn render_out_of_sync(report: &JsonReport) -> String {
    if report.out_of_sync.is_empty() {
        return String::new();
    }
    let rows = report.out_of_sync.iter().map(|line| {
        [
            line.node,
            line.id,
            line.service,
            "out-of-sync",
            &line.detail,
        ]
        .map(str::to_owned)
    });
    let table = output::table(["NODE", "ID", "SERVICE", "REASON", "DETAIL"], rows);
    format!(
        "\n{table}\nThe tokens that registered these are probably dead. Register them again with a live one.\n"
    )
}

fn render(report: &JsonReport) -> String {
    if report.instances.is_empty() && report.nodes.is_empty() {
        return "Nothing to remove.\n".to_owned();
    }
    let instances = report.instances.iter().map(|it| {
        [
            it.node.into(),
            it.id.into(),
            it.service.into(),
            it.tags.join(","),
            it.reason.to_owned(),
            output::word(&it.remove_at),
            it.result.text(),
        ]
    });
    let nodes = report.nodes.iter().map(|it| {
        [
            it.node,
            "(the node)",
            "",
            "",
            "selected",
            "catalog",
            &it.result.text(),
        ]
        .map(str::to_owned)
    });
    let table = output::table(
        [
            "NODE",
            "ID",
            "SERVICE",
            "TAGS",
            "REASON",
            "REMOVE AT",
            "RESULT",
        ],
        instances.chain(nodes),
    );
    let counts = RESULTS
        .iter()
        .filter(|it| report.summary[**it] > 0)
        .map(|it| format!("{} {it}", report.summary[*it]));
    let advice = if report.applied {
        ""
    } else {
        " Nothing was removed: add --apply."
    };
    format!(
        "{table}\n{}.{advice}\n",
        counts.collect::<Vec<_>>().join(", ")
    )
}
