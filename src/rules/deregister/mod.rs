//! Which instance a caller's deregister is about, and what its reply may tell.

pub mod abandoned;
pub mod disclosure;
pub mod elsewhere;
pub mod own_call;
pub mod ties;
