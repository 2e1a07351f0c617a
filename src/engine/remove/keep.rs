//! The shim deletes a link only if that can be undone, or loses nothing.

use crate::consul::Check;
use crate::engine::repair::Repair;
use crate::engine::shared::wait::{Attempt, Wait};
use crate::model::Kind;
use crate::rules::removal::target::Target;
use crate::rules::restore::links;
use crate::rules::{Agent, Origin};

impl Repair {
    /// For a target that its agent has. Keeps the definition of a link, and says whether it has to be ejected for lack of one.
    pub(super) async fn must_eject_instead(&self, target: &Target, agent: Agent) -> Attempt<bool> {
        let Target { key, instance, .. } = target;
        let is_link = key.kind == Kind::Service && target.leader(&self.intent).is_some();
        if !is_link {
            return Ok(false);
        }
        let Some(checks) = self.checks_unless_restorable(target, agent).await? else {
            return Ok(false);
        };
        // Only the ejector could let it back in. A suspect's link has been found dead.
        let policy = self.policy();
        let status = self.status();
        let can_eject = policy.ejects
            && !policy.reaping.excepts(instance)
            && key.is_watched()
            && (status.acls_are_off || status.has_fallback_token)
            && !matches!(self.intent.origin, Origin::Suspect(..));
        // Nothing registers a file's service when its app starts again.
        let is_worth_keeping =
            links::is_worth_keeping(instance, &checks) || self.is_from_a_file(agent, key);
        Ok(can_eject && is_worth_keeping)
    }

    /// Keeps the target's definition. Gives its checks if there is none that would outlast a restart of the shim.
    pub async fn checks_unless_restorable(
        &self,
        Target { key, instance, .. }: &Target,
        agent: Agent,
    ) -> Attempt<Option<Vec<Check>>> {
        let is_kept = || {
            self.definition_of(key, instance)
                .is_some_and(|known| known.outlasts_a_restart() && !known.lacks_a_check())
        };
        // A proxy's checks are not worth a read: it has no maintenance, and a nested one gets its checks from the agent.
        if instance.destination.is_some() && is_kept() {
            return Ok(None);
        }
        let (entry, checks) = match self.service_with_checks(agent, &key.id).await {
            Ok(Some(found)) => found,
            Err(error) if error.is_transient() => return Err(Wait::Failed(error)),
            _ => return Ok(None),
        };
        let is_restorable = self.keep_definition(agent, key, &entry, &checks).await?;
        Ok((!is_restorable).then_some(checks))
    }
}
