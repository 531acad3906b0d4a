//! Faults of plugins: their sockets, and their connections to the runtime.

use std::sync::Arc;

use crate::model::{
    Connection, CpuSet, Fault, Listener, Mount, MountCheck, Party, Rule, Severity, SocketAct, WorkloadName,
};

fn collision(victim: &Listener, other: &Party, what: &str, message: String) -> Fault {
    Fault { observed: Some(victim.path.clone()), ..Fault::new(Rule::SocketCollision, message) }
        .of(&other.name)
        .against(&victim.holder.name)
        .by(Some(&other.actor))
        .about(format!("{} {} {what}", victim.path, other.group))
}

pub fn interference(victim: &Listener, other: &Party, act: SocketAct) -> Fault {
    let Listener { path, holder, .. } = victim;
    let (what, did) = match act {
        SocketAct::Removed => ("removed", "removed"),
        SocketAct::RemovalRefused => ("removed", "tried to remove"),
        SocketAct::BindFailed => ("in use", "failed to bind"),
    };
    collision(
        victim,
        other,
        what,
        format!(
            "{other} {did} {path}, on which {holder} listens; give each a socket of its own, or stop one."
        ),
    )
}

pub fn taken_over(victim: &Listener, taker: &Party) -> Fault {
    let Listener { path, holder, .. } = victim;
    let message = format!(
        "{taker} has taken over {path} from {holder}, which still listens and cannot be reached; stop one of them."
    );
    collision(victim, taker, "taken over", message)
}

pub fn will_share(path: &str, one: &Arc<WorkloadName>, other: &Arc<WorkloadName>) -> Fault {
    let message = format!(
        "{one} and {other} are both to listen on {path}, so one will fail or displace the other; stop one, or give \
         each plugin an allocation and an id of its own."
    );
    Fault { observed: Some(path.to_owned()), ..Fault::new(Rule::SocketCollision, message) }
        .of(one)
        .against(other)
        .about(format!("{path} {one} {other}"))
}

pub fn mounts_missing(check: &MountCheck) -> Fault {
    let MountCheck { holder, name, missing, failed_bind, .. } = check;
    let list = |show: fn(&Mount) -> String| missing.iter().map(show).collect::<Vec<_>>().join(", ");
    let places = list(|mount| mount.destination.display().to_string());
    let effect = failed_bind.as_ref().map(|(path, _)| format!(", so its bind of {path} failed"));
    let advice = match &name.allocation {
        Some(id) => format!("a restart in place keeps that, so replace it with `nomad alloc stop {id}`"),
        None => "delete its pod, so that it is created anew".to_owned(),
    };
    let message = format!("{name} lacks its mounts on {places}{}; {advice}.", effect.unwrap_or_default());
    Fault::new(Rule::MountMissing, message)
        .of(name)
        .by(failed_bind.as_ref().map(|(_, actor)| actor))
        .comparing(
            list(|mount| format!("{} on {}", mount.source.display(), mount.destination.display())),
            "not mounted",
        )
        .about(format!("{} {}", holder.group, holder.member))
}

fn lost(listener: &Listener, message: String) -> Fault {
    Fault { observed: Some(listener.path.clone()), ..Fault::new(Rule::PluginLost, message) }
        .of(&listener.holder.name)
        .about(&listener.path)
}

pub fn unreachable(listener: &Listener, remover: Option<&Party>) -> Fault {
    let Listener { path, holder, .. } = listener;
    let cause = remover
        .map_or_else(|| "the file is gone".to_owned(), |remover| format!("{remover} removed the file"));
    let message =
        format!("{holder} listens on {path}, but {cause}, so nobody can reach it; restart the plugin.");
    Fault { other: remover.map(|remover| remover.name.clone()), ..lost(listener, message) }
        .by(remover.map(|remover| &remover.actor))
}

pub fn disconnected(listener: &Listener) -> Fault {
    let Listener { path, holder, .. } = listener;
    lost(
        listener,
        format!("{holder} listens on {path}, but the kubelet is not connected to it; restart the plugin."),
    )
}

pub fn ended(listener: &Listener) -> Fault {
    let Listener { path, holder, .. } = listener;
    lost(
        listener,
        format!("{holder} has stopped listening on {path}, and nothing has replaced it; check that plugin."),
    )
}

/// Only `info`: it may be left from a plugin that was removed on purpose.
pub fn dead_file(path: &str) -> Fault {
    let message = format!("Nobody listens on {path}; check its plugin, or remove the file.");
    Fault { observed: Some(path.to_owned()), ..Fault::new(Rule::PluginLost, message) }
        .with_severity(Severity::Info)
        .about(path)
}

fn duplicate_of(older: &Connection, newer: &Connection, count: usize, message: String) -> Fault {
    Fault::new(Rule::NriDuplicate, message)
        .of(&newer.holder.name)
        .against(&older.holder.name)
        .by(Some(&newer.holder.actor))
        .comparing("1 connection", format!("{count} connections"))
}

fn holders(older: &Connection, newer: &Connection) -> String {
    match older.holder == newer.holder {
        true => format!("all held by {}", older.holder),
        false => format!("held by {} and by {}", older.holder, newer.holder),
    }
}

pub fn duplicate(plugin: &str, older: &Connection, newer: &Connection, count: usize) -> Fault {
    let message = format!(
        "NRI plugin {plugin} is registered on {count} connections, {}, so each container that it adjusts fails to be \
         created; restart the plugin, or stop one copy.",
        holders(older, newer)
    );
    duplicate_of(older, newer, count, message).about(format!("{} {plugin}", newer.socket))
}

/// A warning, since they may as well be different plugins of one program.
pub fn possible_duplicate(older: &Connection, newer: &Connection, count: usize) -> Fault {
    let message = format!(
        "One program has {count} connections to {}, {}, and allocguard did not see under which names they registered; \
         if containers fail with \"both tried to set\", restart it.",
        newer.socket,
        holders(older, newer)
    );
    duplicate_of(older, newer, count, message)
        .with_severity(Severity::Warning)
        .about(format!("{} {}", newer.socket, newer.command))
}

pub fn given_up(plugin: &str, older: &Connection, newer: &Connection, count: usize) -> Fault {
    let message = format!(
        "NRI plugin {plugin} keeps connecting again, so allocguard has stopped ending its duplicates; restart {}, \
         and upgrade it.",
        newer.holder
    );
    duplicate_of(older, newer, count, message).about(format!("{} {plugin} given up", newer.socket))
}

fn described(connection: &Connection) -> String {
    let name = connection.plugin.as_ref().map(|name| format!("{name} ")).unwrap_or_default();
    format!("NRI plugin {name}of {}", connection.holder)
}

pub fn nri_lost(last: &Connection) -> Fault {
    let message = format!(
        "The {} is no longer connected to {}, so containers start without it; restart the plugin.",
        described(last),
        last.socket
    );
    Fault { observed: last.plugin.clone(), ..Fault::new(Rule::PluginLost, message) }
        .of(&last.holder.name)
        .about(format!("{} {}", last.socket, last.plugin.as_deref().unwrap_or(&last.holder.actor.executable)))
}

pub fn started_unpinned(workload: &Arc<WorkloadName>, cpus: &CpuSet, last: &Connection) -> Fault {
    let message = format!(
        "{workload} started while the {} was away, and has no cpuset of its own; recreate it if that plugin pins CPUs.",
        described(last)
    );
    Fault { observed: Some(cpus.to_string()), ..Fault::new(Rule::PluginLost, message) }
        .of(workload)
        .against(&last.holder.name)
        .about(workload.container_id.as_ref().unwrap_or(&workload.name))
}
