//! What a case can say. A misspelt fact does not compile.
//!
//! In an instance's text, `p>web` is a proxy for `web`, `redis-1=redis` is an ID with another
//! name, `web@host` has an address, and `web:80` a port. Spaces separate instances.

pub use self::{Detail::*, Fact::*, Node::*, Seen::*, Start::*};

type Text = &'static str;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Node {
    /// The shim's own agent.
    Here,
    Live,
    Dead,
    /// It has no agent.
    K8s,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fact {
    /// Its agent has these, and the catalog lists them.
    Runs(Node, Text),
    /// Only its agent has these.
    Has(Node, Text),
    /// Only the catalog lists these.
    Lists(Node, Text),
    Passing(Text),
    Critical(Text),
    HasFailingCheck(Text),

    /// The shim's record, from a minute ago.
    Saw(Node, Text, Seen),
    /// The agent accepted a deregister of this ID, whose instance the shim never saw.
    RemovedUnseen(Text),
    /// Those records are from when the shim's agent had the dead node's name.
    HereWasDead,
    /// Before those removals, a search had shown that no other node had the ID.
    HadNoReplica,
    CallerRegistered(Node, Text),
    AnotherRegistered(Node, Text),
    /// Those registers were just now, and not long ago.
    RegistersAreNew,
    Queued(Node, Text, &'static [Detail]),
    /// The watcher has seen this proxy with its destination.
    Watched(Text),
    /// Another caller's lease on this ID on the agentless node is this many seconds old.
    LeasedByAnother(Text, u64),
    LeasedByCaller(Text),

    RouteToOwner,
    RouteCatalog,
    RouteCopies,
    SpareHealthy,
    ProtectOwners,
    TrustAny,
    FallBackOnOwnNode,
    NoCatalogFallback,
    /// On a version that answers 200 for an unknown ID.
    AclsAreOff,
    NoFallbackToken,
    TokenIsUnexamined,

    CallerHasNoToken,
    CallerHadGone,
    ScopeIsUnknown,
    TokenIsDead,
    LeaderKnowsTheToken,
    Denied(Text),
    MeetsAnOverload(Text),
    /// The first removal of this ID gets 404, although the agent has it.
    MeetsOne404(Text),
    RegisteredMeanwhile(Text),
    GainsAProxyMeanwhile(Text),
    /// That happens only while the shim's own removal of it is on its way.
    GainsAProxyInFlight(Text),

    SeveralAgents,
    AnotherAgentAnswers,
    AgentIsAway,
    AgentCannotSync,
    RemovalsAreSlow,
    LookupsFail,
    /// Lookups fail until the caller's own call has been answered.
    FirstLookupFails,
    ReplyIsLost,
    LeaderIsLost,
    /// The leader is lost once the caller's own call has been answered.
    LeaderIsLostAfterwards,
    /// ACLs hide the catalog's nodes, and nothing says so.
    NodesAreHidden,
    Reloading,
    /// It has only just, and no list has shown that.
    ReloadHasFailed,
    /// A reload fails just before the first removal reaches the agent.
    ReloadFailsInFlight,
    /// A reload hides this service, or only its failing check. It ends while the agent is slow to say if it is loaded.
    HiddenByAReload(Text),
    ChecksAreUnloaded,
    ListsAreFiltered,
    /// A storm has just made the shim list the catalog's IDs, when there were none.
    AListLackedIt,
    /// The shim was not running when the agent came back.
    ShimWasDown,
    PortAccepts,
    PortIsSilent,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Seen {
    Present,
    Vanish,
    MaybeRemoved,
    LeaveTheCatalog,
    Removed,
    /// It was removed, and its links may be left.
    Unfinished,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Detail {
    Got200,
    NodeWasChosen,
    Unconfirmed,
    WithFailingCheck,
    LeftAgent,
    LeftCatalog,
    WithLinks,
    Begun,
    MetReload,
    MayBeCancelled,
    /// It rests on its caller's token alone.
    NoProof,
    BeforeAWipe,
    JustNow,
    LongAgo,
    After(Text),
    /// The catalog was behind the agent, which may have this.
    RegisteredAs(Text),
}

#[derive(Clone, Copy, Debug)]
pub enum Start {
    /// At that node's agent, through `HTTP_PROXY` unless it is the shim's own.
    Deregister(Node, Text),
    DeregisterCheck(Text),
    DeregisterInCatalog(Node, Text),
    Deliver(Node, Text),
    /// The watcher has missed this side of a link for its whole grace.
    Miss(Text),
    ReapNotListening(Text),
    /// By `new=web`.
    ReapReplaced(Text),
    ReapNotOnAgent(Text),
    ReapDeadNode(Node, Text),
    PurgeSelected(Text),
    PurgeLinked(Text),
    SweepCritical(Text),
    SweepNotOnAgent(Text),
}

impl Node {
    pub const ALL: [Self; 4] = [Here, Live, Dead, K8s];

    pub fn name(self) -> &'static str {
        ["here", "live", "dead", "k8s"][self as usize]
    }

    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|node| node.name() == name)
    }
}
