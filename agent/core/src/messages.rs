//! What goes into the engine, and what comes out.

use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use crate::model::{
    Actor, AuthorityId, CgroupId, CgroupState, CpuSet, CpuTimes, CpusetWrite, DeviceNode, DeviceNumber,
    DeviceOpen, Event, FencePlan, FenceReport, FileChange, Finding, IntruderKind, Ledger, Listener,
    MountCheck, NodeView, Party, Permissions, PolicyChange, Resource, Setup, SocketAct, Sockets, Steering,
    TaskMove, ThreadRun, Time, Workload,
};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Input {
    Online(CpuSet),
    /// The NUMA nodes that have memory.
    MemoryNodes(CpuSet),
    /// The date at [`Time::ZERO`], which changes when the clock is set.
    Booted(SystemTime),
    Ledger(AuthorityId, Box<Ledger>),
    /// The setup is read together with the ledger.
    Setup(AuthorityId, Box<Setup>),
    /// The authority agreed with its last ledger, in a look that began at `at`. `generation` is the
    /// kernel's, read before that look.
    Confirmed {
        authority: AuthorityId,
        at: Time,
        generation: Option<u64>,
    },
    /// At this time the authority still said what it had said when it confirmed its last ledger.
    Reconfirmed(AuthorityId, Time),
    /// The last ledger was read in a look that began at this time, but the authority did not answer.
    Unconfirmed(AuthorityId, Time),
    /// The last ledger holds all that its API had at this time.
    ApiRead(AuthorityId, Time),
    /// The authority was waited for in vain, and is no longer followed.
    AuthorityGone(AuthorityId),
    /// A cgroup has been recognised, or is now known better.
    Workload(CgroupId, Box<Workload>),
    Observed(CgroupId, CgroupState),
    Gone(CgroupId),
    Write(Box<CpusetWrite>),
    /// Someone wrote to a cgroup above this workload.
    AncestorWritten(CgroupId, Resource, Actor),
    Open(DeviceOpen),
    /// A device filter has turned down an open by this workload.
    Denied(CgroupId, DeviceNumber, Permissions),
    /// The device of this name is being taken from its driver, by a process or by the kernel.
    Unbound(String, Option<Actor>),
    /// A pod's start was refused at this time. The text ends in the pod's UID.
    Held(String, Time),
    /// A look at [`crate::engine::Engine::nodes_to_inspect`].
    Inspected(CgroupId, Vec<NodeView>),
    /// Whether the devices of an [`Effect::RestoreAccess`] can now be opened.
    AccessRestored(CgroupId, bool),
    Moved(TaskMove),
    /// The managed devices that a workload's processes have open.
    Descriptors(CgroupId, Vec<(DeviceNumber, Actor)>),
    /// The devices with room for one user that processes outside all workloads have open, and no workload has.
    HostDescriptors(Vec<(DeviceNumber, Actor)>),
    /// The result of an [`Effect::Write`], and the state read back.
    Wrote {
        cgroup: CgroupId,
        resource: Resource,
        state: Option<CgroupState>,
        /// Why it was not made, if it would have harmed someone.
        obstacle: Option<String>,
    },
    /// A repair has changed this.
    Changed(Box<FileChange>),
    /// An [`Effect::Write`] was dropped, because the ledger changed first.
    NotWritten(CgroupId, Resource),
    /// The result of an [`Effect::MoveBack`].
    MovedBack {
        pid: u32,
        done: bool,
    },
    Sockets(Sockets),
    /// This comes before the look that shows its result.
    SocketAct(Box<(Listener, SocketAct, Party)>),
    Mounts(Box<MountCheck>),
    /// This process was refused an NRI connection at this time.
    Barred(u32, Time),
    /// The result of an [`Effect::EndConnections`].
    ConnectionsEnded(Vec<u64>),
    CpuTimes(Box<CpuTimes>),
    /// The answer to an [`Effect::ReadUsage`], in its order.
    Usage(Vec<Option<Duration>>),
    /// The answer to an [`Effect::ReadThreads`].
    Threads(Vec<ThreadRun>),
    Steered(Box<Steering>),
    Fenced(FenceReport),
    /// An earlier run wrote this value ahead of the orchestrator, or was about to. It follows the workload's state.
    Narrowed(CgroupId, CpuSet),
    /// The kernel has dropped events, which may have been later than those just fed.
    EventsLost,
    /// An [`Effect::Policy`] has failed, so the kernel refuses nothing until its policy is reset.
    PolicyFailed,
    /// The kernel had no room for this workload's guard.
    GuardLeftOut(CgroupId),
    /// An earlier run left these open.
    Carried(Vec<Finding>),
    /// Every authority has been heard and every container named, so a fault that has not shown by now is not there.
    AllSeen,
    /// This run is about to end, so the next tick records what the next run could not know.
    Leaving,
    /// The operator has run `arm`, which releases the brake.
    Armed,
    /// Action is suspended or resumed.
    Disarmed(bool),
    /// Every event before this time has been fed. Graces run out by this clock, so that an agent that
    /// stalls does not hold old events against a later ledger.
    CaughtUp(Time),
    Tick,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Effect {
    Finding(Box<Finding>),
    Event(Box<Event>),
    Policy(PolicyChange),
    /// Write `value`, read the state back, and answer with [`Input::Wrote`].
    Write {
        cgroup: CgroupId,
        resource: Resource,
        value: CpuSet,
        purpose: Purpose,
    },
    /// systemd may hold a wrong value for this cgroup, which it would write at its next reload.
    CheckUnit(CgroupId, Resource),
    /// Answer with [`Input::MovedBack`].
    MoveBack {
        pid: u32,
        from: CgroupId,
        to: CgroupId,
    },
    /// Let the workload open these nodes again, and answer with [`Input::AccessRestored`].
    RestoreAccess(CgroupId, Vec<DeviceNode>),
    /// Devices have changed hands, so a descriptor that was in order may no longer be.
    ScanDescriptors,
    /// Install [`crate::engine::Engine::socket_refusals`], and end these NRI connections if the one to keep is still open.
    EndConnections {
        kept: u64,
        ended: Vec<u64>,
    },
    /// A verdict waits for an [`Input::Sockets`] that begins no earlier than this.
    LookAtSockets(Time),
    /// A verdict waits for a reading of this cgroup that begins no earlier than this.
    Observe(CgroupId, Time),
    /// A verdict waits for the authority's word: answer with [`Input::Confirmed`].
    ConfirmLedger,
    /// A verdict waits for a fresh read of the API: answer with [`Input::ApiRead`].
    ReadApi(AuthorityId),
    /// Answer at once with [`Input::Usage`]: how long each of these workloads has run.
    ReadUsage(Vec<CgroupId>),
    /// Answer at once with [`Input::Threads`], for the threads on these CPUs. Given workloads, only theirs are wanted.
    ReadThreads(CpuSet, Option<Vec<CgroupId>>),
    /// These owners have these CPUs, and a trace is to tell of everyone else there.
    Trace(Vec<(CgroupId, CpuSet)>),
    /// Time was taken from the owners of these CPUs.
    Stolen(Vec<(u32, IntruderKind, Duration)>),
    /// Bring the node in line with this from now on, and answer each attempt with [`Input::Fenced`].
    Fence(Box<FencePlan>),
    /// A cpuset write changed nothing or concerned nobody, so it is only counted. If it is a `repeat`, so are its like,
    /// until a ledger is next read.
    QuietWrite {
        repeat: Option<u64>,
    },
    /// An outsider's write or open may have been wrong, and can no longer be judged.
    UnjudgedAct,
    /// The brake has begun to hold this part of the ledger.
    ActionLimitReached(&'static str),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Purpose {
    Repair,
    /// Applies the pool early, or undoes that. systemd is not told, so the orchestrator's value stays there.
    FollowPool,
}
