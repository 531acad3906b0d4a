//! The vocabulary: what was promised, what is so, and what is said and done about it.

mod abridging;
mod actor;
mod advice;
mod config;
mod cpuset;
mod device;
mod fence;
mod finding;
mod ledger;
mod mode;
mod names;
mod observation;
mod overlay;
mod plugin;
mod policy;
mod quantity;
mod running;
mod setup;
mod shared_nodes;
mod tasks;
mod topology;
mod tuning;
mod workload;

pub use self::abridging::abridged;
pub use self::actor::{Actor, Ancestor, Callers, Identity};
pub use self::config::{Config, Key, SavedPolicy, Setting, Unreadable, Values, has_option};
pub use self::cpuset::{CpuSet, CpuSetError, Resource};
pub use self::device::{
    DeviceAllocation, DeviceKind, DeviceLedger, DeviceNode, DeviceNumber, Hardware, Inside, Interface,
    LostSpec, NodeView, Outage, Passage, Permissions, Shut, Unhealthy,
};
pub use self::fence::{FenceChange, FencePlan, FenceReport, FunctionOwners};
pub use self::finding::{
    Action, Ending, Event, EventKind, Fault, Finding, Rule, Severity, State, Subject, optional_in_key,
};
pub use self::ledger::{
    ApiLedger, AuthorityId, CpuLedger, Dispute, Doubt, Ledger, Limit, Listing, Part, Reconciler, Roster,
    Terms,
};
pub use self::mode::{Mode, Modes, Override};
pub use self::names::{CgroupPath, ContainerPath, GroupId, HostPath, MemberName, ResourceName};
pub use self::observation::{
    CgroupState, CpusetFile, CpusetWrite, DeviceOpen, FileChange, Origin, Outcome, ParentLimit, TaskMove,
};
pub use self::overlay::{Claim, ClaimedCpus, Overlay, Precedence, Rank};
pub use self::plugin::{Connection, Listener, Mount, MountCheck, Party, SocketAct, SocketKind, Sockets};
pub use self::policy::{CpuGuard, DeviceGuard, Guard, Masks, PolicyChange, PoolId, SetGuard};
pub use self::quantity::{Quantity, QuantityError};
pub use self::running::{
    CpuTime, CpuTimes, Interrupt, Intruder, IntruderKind, Intrusion, Runner, Solitude, Stays, Steering,
    ThreadRun,
};
pub use self::setup::{NodeAgent, PodNature, Rejection, RejectionCause, Request, Setup};
pub use self::tasks::{Task, TaskRunner};
pub use self::topology::{Amounts, Placed, PolicyShift, Published, TopologyPolicy, Zone, Zones};
pub use self::tuning::{OwnerTuning, Remark, Tuning};
pub use self::workload::{CgroupId, Holder, PodName, Role, Workload, WorkloadName, names};

/// A moment, as the time since boot. The kernel stamps its events with the same clock.
pub type Time = std::time::Duration;
