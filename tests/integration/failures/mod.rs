//! Repairs while something fails, stalls or restarts.

mod abandoned;
mod agent_away;
mod clock_steps;
mod faults;
mod lost_replies;
mod reload;
mod state;
mod storms;
