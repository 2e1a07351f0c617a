//! The commands that an operator runs.

mod advice;
mod doctor;
mod history;
mod purge;
mod searching;
mod sweep;
mod sweep_zombies;
