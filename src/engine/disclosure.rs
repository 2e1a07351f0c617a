//! Asks Consul whether a caller may learn what the shim has found out for its deregister.

use std::time::Duration;

use super::repair::Repair;
use crate::consul::{Access, Question, Resource};
use crate::rules::Report;
use crate::rules::disclosure::{self, Concerned};

/// The agent answers from its cache, and this comes on top of the reply's deadline.
const TIMEOUT: Duration = Duration::from_millis(400);

impl Repair {
    /// `None` if the caller may be told everything. Otherwise it gets Consul's own answer, and this report.
    pub(super) async fn report_for_a_stranger(&self) -> Option<Report> {
        let secret = self
            .in_situation(|situation| disclosure::secret(situation, &self.progress, &self.seen))?;
        let questions: Vec<Question<'_>> = secret.about.iter().flat_map(questions_about).collect();
        let answers =
            tokio::time::timeout(TIMEOUT, self.callers_client().authorize(&questions)).await;
        let may_learn_all = answers.ok().and_then(Result::ok).is_some_and(|answers| {
            secret.about.iter().zip(answers.as_chunks().0).all(
                |(concerned, [read, write, read_node])| {
                    // Whoever may write a service can find its instances on any node, by deregistering them in the catalog.
                    *write || *read && (*read_node || concerned.other_node.is_none())
                },
            )
        });
        (!may_learn_all).then_some(secret.public_report)
    }
}

fn questions_about(concerned: &Concerned) -> [Question<'_>; 3] {
    let node = concerned
        .other_node
        .as_ref()
        .map_or("", |name| name.as_str());
    [
        (Resource::Service, &concerned.service, Access::Read),
        (Resource::Service, &concerned.service, Access::Write),
        (Resource::Node, node, Access::Read),
    ]
}
