//! The caller's answer, and how much of what the shim has found out it may learn.

use super::forward::Forwarded;
use super::located::Subject;
use crate::consul::{Access, Question, Resource};
use crate::engine::answer::{Answer, Outcome, Responder};
use crate::engine::repair::Repair;
use crate::rules::deregister::disclosure::{self, Concerned};
use crate::rules::deregister::own_call::{AgentSays, OwnCall};
use crate::rules::removal::target::Stays;
use crate::rules::{Action, CatalogFallback, Report};
use crate::store::Presence;

impl Repair {
    pub(super) async fn reply(
        &self,
        forwarded: &Forwarded,
        subject: Subject,
        responder: Responder,
    ) {
        let own_answer = forwarded.answer.clone();
        let better = self.answer_for(&forwarded.call, subject);
        let report = self.account.lock().report.clone();
        let is_passed_through = matches!(better, None | Some(Answer::MemberDead));
        let outcome = match self
            .report_for_a_stranger(&forwarded.call, &report, is_passed_through)
            .await
        {
            Some(public) => {
                self.account.lock().public_outcome = Some(public.outcome());
                Outcome {
                    answer: own_answer,
                    summary: public.summary(),
                }
            }
            None => {
                let is_real = |answer: &Answer| {
                    !self.policy().dry_run
                        || matches!(answer, Answer::TooLate | Answer::Protected(_))
                };
                Outcome {
                    answer: better.filter(is_real).unwrap_or(own_answer),
                    summary: report.summary(),
                }
            }
        };
        self.account.lock().was_acknowledged = Some(outcome.answer.is_success());
        // The caller may have hung up, which changes nothing.
        let _ = responder.send(outcome);
    }

    /// The one place where the caller's answer is decided. `None` passes on whatever came of its own call.
    fn answer_for(&self, call: &OwnCall, subject: Subject) -> Option<Answer> {
        let gone = (!call.was_accepted()).then_some(Answer::Gone);
        match subject {
            Subject::Gone => gone,
            Subject::Sought if self.is_plain_repeat(call) => {
                self.did(Action::AlreadyRemoved);
                gone
            }
            Subject::Sought | Subject::Found(_) | Subject::Stays(Stays::Skipped) => None,
            Subject::Stays(Stays::Failed(error)) if call.is_refusal(&error) => None,
            Subject::Stays(Stays::Failed(error)) => Some(Err(error).into()),
            Subject::Stays(Stays::Protected(remaining)) => Some(Answer::Protected(remaining)),
            Subject::Stays(Stays::MemberDead) => Some(Answer::MemberDead),
            Subject::Stays(Stays::TooLate) => Some(Answer::TooLate),
        }
    }

    /// The agent lacks what the shim has seen it let go. That is enough for a 200 even if the
    /// catalog is slow, which would otherwise fail every client that removes both sides of a link.
    pub(super) fn is_plain_repeat(&self, call: &OwnCall) -> bool {
        let route = &self.intent.route;
        call.repeats_a_removal()
            && call.agent_says(&self.status()) == AgentSays::Unknown
            && route.agent.is_some()
            && route.name.is_some()
            && self.policy().catalog_fallback != CatalogFallback::Off
    }

    pub(super) async fn hand_over_repeated(&self, call: &OwnCall) {
        if let (Some(instance), Some(Presence::Removed { links_done: false })) =
            (&call.earlier.instance, call.earlier.presence())
        {
            let removed = self
                .target(&self.intent.route, instance)
                .had_left_its_agent();
            self.hand_over_one(&removed, true).await;
        }
    }

    /// `None` if the caller may be told everything. Otherwise it gets Consul's own answer, and this report.
    async fn report_for_a_stranger(
        &self,
        call: &OwnCall,
        report: &Report,
        is_passed_through: bool,
    ) -> Option<Report> {
        if self.has_shown_right() {
            return None;
        }
        let policy = self.policy();
        let status = self.status();
        let seen = self.account.lock().seen.clone();
        let reply = disclosure::PendingReply {
            intent: &self.intent,
            call,
            report,
            is_passed_through,
            seen: &seen,
        };
        let secret = self.tables(|tables| disclosure::secret(&reply, &policy, &status, tables))?;
        let questions: Vec<Question<'_>> = secret.about.iter().flat_map(questions_about).collect();
        let Some(answers) = self.ask_about_caller(&questions).await else {
            return Some(secret.public_report);
        };
        let may_learn_all = secret.about.iter().zip(answers.as_chunks().0).all(
            |(concerned, [read, write, read_node])| {
                // Whoever may write a service can find its instances on any node, by deregistering them in the catalog.
                *write || *read && (*read_node || concerned.other_node.is_none())
            },
        );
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
