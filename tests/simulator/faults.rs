//! What happens to the cluster during a storm, and how the calm mends it.

use std::time::Duration;

use jiff::SignedDuration;

use super::clients::Order;
use super::consul::Liveness;
use super::ledger::Call;
use super::settings::Setting;
use super::world::{AGENTS, Fault, World};

/// With fewer services than this, no reload is slow.
const MANY_SERVICES: usize = 20;
const CLOCK_SAVED_WITHIN: Duration = Duration::from_secs(7);
const QUICKEST_RESTART: Duration = Duration::from_secs(1);

impl World {
    pub fn strike(&mut self) {
        let Some(fault) = self.random.choice(self.setup.faults.clone()) else {
            return;
        };
        let agent = if self.random.bool() {
            0
        } else {
            self.random.usize(1..AGENTS.len())
        };
        match fault {
            Fault::Network => self.network.is_flaky = !self.one_in(3),
            Fault::Reloads => self.reload(agent),
            // Only a token with `agent:read` can learn that a reload has failed.
            Fault::FailedReloads if self.runs_with(Setting::NoFallbackToken) => {}
            Fault::FailedReloads => self.fail_a_reload(),
            // A balancer with one agent left behind it cannot be told from that agent.
            Fault::Agents if self.has(Fault::Balancer) => self.stop_or_resume(2),
            Fault::Agents => self.stop_or_resume(agent),
            Fault::Leader if self.consul.has_leader && self.one_in(3) => {
                self.operation("lost leaders", String::new);
                self.consul.has_leader = false;
            }
            Fault::Leader => self.elect(),
            Fault::Kills if self.one_in(3) => self.kill_in = Some(self.random.u32(..40)),
            Fault::Tokens if self.setup.has_acls && self.one_in(2) => {
                let token = self.tokens[self.tokens.len() - 2].clone();
                self.consul.tokens.as_mut().map(|all| all.remove(&token));
                self.operation("token deletions", || token);
                self.issue_token();
            }
            Fault::Neglect => (0..3).for_each(|_| self.neglect()),
            Fault::Deaths => (0..3).for_each(|_| self.strike_a_process()),
            Fault::Commands => self.commands.is_due |= self.random.u8(..3) == 0,
            Fault::Clock if self.is_shim_running => self.set_the_clock(),
            Fault::Disk => {
                let fails = self.disk_fails_since.is_none() && self.one_in(2);
                self.set_disk_failing(fails);
            }
            Fault::Kills | Fault::Tokens | Fault::Balancer | Fault::Clock => {}
        }
    }

    /// A failing disk hurts most when a register cancels a removal, which chance alone would seldom hit.
    pub fn strike_at(&mut self, order: &Order) {
        if self.has(Fault::Disk) && self.may_cancel_a_removal(order) && self.one_in(3) {
            self.set_disk_failing(true);
        }
    }

    pub fn may_cancel_a_removal(&self, order: &Order) -> bool {
        let is_answered = |call: &&Call| {
            call.order.id == order.id && call.ended.is_some() && !call.order.is_register()
        };
        let latest = self.ledger.calls.iter().rfind(is_answered);
        order.is_register()
            && latest.is_some_and(|call| call.says("queued") || call.says("catalog"))
    }

    pub fn mend(&mut self) {
        (self.network.is_flaky, self.kill_in) = (false, None);
        self.elect();
        self.set_disk_failing(false);
        if self.consul.agents[0].failed_at.is_some() {
            self.reload(0);
        }
        // An operator follows doctor's advice.
        self.consul.agents[0].has_id_clash = false;
        (0..AGENTS.len()).for_each(|agent| self.resume(agent));
    }

    /// Brings the next full sync forward, to spare the wait for it.
    pub fn hasten_full_sync(&mut self) {
        self.note(|| "every agent does a full sync".to_owned());
        self.consul
            .agents
            .iter_mut()
            .for_each(|it| it.full_sync_at = Duration::ZERO);
    }

    fn set_the_clock(&mut self) {
        let step = SignedDuration::from_mins(self.random.i64(-60..=60));
        self.operation("clock steps", || format!("{step:#}"));
        if !self.spares_clock {
            self.clock_steps.push((self.consul.now, step));
        }
    }

    /// Only the wall clock says for how long the shim was down, so a step that it had no time to save counts as downtime.
    pub fn undo_unsaved_clock_steps(&mut self, saved_lead: SignedDuration) {
        let Some(killed_at) = self.ledger.killed_at else {
            return;
        };
        let lost = self
            .ledger
            .forgotten
            .last()
            .filter(|lost| lost.end == killed_at);
        let saved_until = lost.map_or(killed_at, |lost| lost.start);
        let may_be_unsaved = |(at, _): &mut (Duration, _)| *at + CLOCK_SAVED_WITHIN >= saved_until;
        while (self.wall_clock_error() + saved_lead).abs().as_secs() > 30
            && self.clock_steps.pop_if(may_be_unsaved).is_some()
        {}
    }

    /// How far the wall clock is from the true time.
    pub fn wall_clock_error(&self) -> SignedDuration {
        self.clock_steps.iter().map(|(_, step)| *step).sum()
    }

    fn set_disk_failing(&mut self, fails: bool) {
        if fails != self.disk_fails_since.is_some() {
            self.operation(
                if fails {
                    "disk failures"
                } else {
                    "disk repairs"
                },
                String::new,
            );
            self.disk.set_failing(fails);
            self.ledger
                .unsaved
                .extend(self.disk_fails_since.map(|since| since..self.consul.now));
            self.disk_fails_since = fails.then_some(self.consul.now);
        }
    }

    fn elect(&mut self) {
        if !std::mem::replace(&mut self.consul.has_leader, true) {
            self.note(|| "there is a leader again".to_owned());
        }
    }

    fn reload(&mut self, index: usize) {
        let (now, agent) = (self.consul.now, &self.consul.agents[index]);
        if agent.liveness != Liveness::Running || agent.is_reloading(now) {
            return;
        }
        let is_slow = agent.services.len() >= MANY_SERVICES && self.one_in(8);
        let (lasts, syncs) = (
            self.millis(if is_slow { 6000..15_000 } else { 100..2500 }),
            self.one_in(4),
        );
        self.consul.agents[index].reload(now, lasts, &mut self.random);
        self.consul.agents[index].syncs_while_reloading = syncs;
        self.operation("reloads", || {
            format!(
                "{} for {lasts:?}, syncing meanwhile: {syncs}",
                AGENTS[index]
            )
        });
    }

    /// Or else a good one ends that state.
    fn fail_a_reload(&mut self) {
        let agent = &self.consul.agents[0];
        if agent.failed_at.is_some() {
            if self.one_in(4) {
                self.reload(0);
            }
        } else if agent.liveness == Liveness::Running
            && !agent.is_reloading(self.consul.now)
            && self.one_in(3)
        {
            self.operation("failed reloads", String::new);
            self.consul.agents[0].fail_to_reload(self.consul.now);
        }
    }

    fn stop_or_resume(&mut self, index: usize) {
        if self.consul.agents[index].liveness != Liveness::Running {
            // Workers stay away for longer, so that gossip notices.
            if index == 0 || self.one_in(2) {
                self.resume(index);
            }
            return;
        }
        let (kind, how) = match self.random.u8(..if index == 0 { 16 } else { 8 }) {
            0..3 => ("crashes", Liveness::Crashed),
            3..5 => ("pauses", Liveness::Paused),
            5..7 => ("leaves", Liveness::Left),
            7 => ("wipes", Liveness::Crashed),
            _ => return,
        };
        self.operation(kind, || AGENTS[index].to_owned());
        self.consul.agents[index].stop(how, self.consul.now);
        self.deliver_held();
        if kind == "wipes" {
            self.consul.wipe(index);
            self.consul.agents[index].has_id_clash = index == 0 && self.one_in(2);
            self.ledger.wiped_at.insert(AGENTS[index], self.consul.now);
        }
    }

    fn resume(&mut self, index: usize) {
        let agent = &self.consul.agents[index];
        if agent.liveness != Liveness::Running
            && self.consul.now >= agent.stopped_at + QUICKEST_RESTART
        {
            self.operation("returns", || AGENTS[index].to_owned());
            self.consul.agents[index].resume(self.consul.now);
            self.processes
                .returned_at
                .insert(AGENTS[index], self.consul.now);
            self.settle_residents(index);
        }
    }
}
