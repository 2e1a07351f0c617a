//! Verifies a plain deregister on a node with many services, without a read that goes through them all.
//! Among 1,000 services, that read takes as long as the deregister itself.

use crate::consul::Error;
use crate::engine::repair::Repair;
use crate::rules::Agent;
use crate::rules::removal::target::Target;

/// With more services than this, two indexed reads cost less than one scan of the node's entries.
const CROWDED: usize = 200;

impl Repair {
    /// If the catalog has neither the instance nor a proxy for it, the scans that follow are not needed.
    /// Any other answer proves nothing, and leaves the question to them.
    pub(super) async fn rule_out_entries(&self, target: &Target) -> Result<(), Error> {
        let Target {
            key,
            route,
            instance,
            ..
        } = target;
        let status = self.status();
        // Background work comes in crowds, which share one scan.
        let is_worth_it = self.intent.is_call()
            && key.is_watched()
            && status.sees_all
            && status.services_on_agent > CROWDED;
        let Some(node) = route.name.as_ref().filter(|_| is_worth_it) else {
            return Ok(());
        };
        let catalog = self.reader(Agent::Upstream);
        let both = async {
            tokio::try_join!(
                biased;
                catalog.lacks_entry(node, instance),
                catalog.lacks_proxies(node, &instance.name)
            )
        };
        match self.ask(both).await {
            Ok((true, true)) => self.note_no_entries(node, &key.id),
            Err(error) if error.is_transient() => return Err(error),
            _ => {}
        }
        Ok(())
    }
}
