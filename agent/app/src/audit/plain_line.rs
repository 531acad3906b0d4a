//! The short way to an event's line. Only events come by the thousand, and serde looks at each byte of each key
//! and value. This copies them as they are, and then checks the whole line at once.

use allocguard_core::model::{Actor, Ancestor, Event, Identity, WorkloadName};
use serde::Serialize;

use super::record::{Body, Record};

struct Line<'a> {
    bytes: &'a mut Vec<u8>,
    /// How many of them are syntax.
    quotes: usize,
}

impl Line<'_> {
    #[inline(always)]
    fn syntax(&mut self, text: &str, quotes: usize) {
        self.bytes.extend_from_slice(text.as_bytes());
        self.quotes += quotes;
    }

    /// `lead` is what comes before the value: a comma or a brace, and the key.
    #[inline(always)]
    fn text(&mut self, lead: &str, value: Option<&str>) {
        if let Some(value) = value {
            self.syntax(lead, 4);
            self.bytes.push(b'"');
            self.bytes.extend_from_slice(value.as_bytes());
            self.bytes.push(b'"');
        }
    }

    #[inline(always)]
    fn number(&mut self, lead: &str, value: Option<impl Serialize>) {
        if let Some(value) = value {
            self.syntax(lead, 2);
            let _ = serde_json::to_writer(&mut *self.bytes, &value);
        }
    }

    fn workload(&mut self, workload: Option<&WorkloadName>) {
        self.syntax(r#","workload":"#, 2);
        let Some(workload) = workload else { return self.syntax("null", 0) };
        let WorkloadName {
            name,
            authority,
            namespace,
            pod,
            container,
            pod_uid,
            job,
            group,
            task,
            allocation,
            domain,
            container_id,
            cgroup,
        } = workload;
        self.text(r#"{"name":"#, Some(name));
        self.text(r#","authority":"#, authority.as_deref());
        self.text(r#","namespace":"#, namespace.as_deref());
        self.text(r#","pod":"#, pod.as_deref());
        self.text(r#","container":"#, container.as_deref());
        self.text(r#","pod_uid":"#, pod_uid.as_deref());
        self.text(r#","job":"#, job.as_deref());
        self.text(r#","group":"#, group.as_deref());
        self.text(r#","task":"#, task.as_deref());
        self.text(r#","allocation":"#, allocation.as_deref());
        self.text(r#","domain":"#, domain.as_deref());
        self.text(r#","container_id":"#, container_id.as_deref());
        self.text(r#","cgroup":"#, cgroup.as_deref());
        self.syntax("}", 0);
    }

    fn actor(&mut self, actor: Option<&Actor>) {
        self.syntax(r#","actor":"#, 2);
        let Some(Actor {
            pid,
            name,
            executable,
            parent,
            parent_pid,
            cgroup,
            identity,
            request: _,
            acted_at: _,
        }) = actor
        else {
            return self.syntax("null", 0);
        };
        self.number(r#"{"pid":"#, Some(pid));
        self.text(r#","name":"#, Some(name));
        self.text(r#","executable":"#, Some(executable));
        self.text(r#","parent":"#, Some(parent));
        self.number(r#","parent_pid":"#, Some(parent_pid));
        self.text(r#","cgroup":"#, Some(cgroup));
        identity.iter().for_each(|identity| self.identity(identity));
        self.syntax("}", 0);
    }

    fn identity(&mut self, Identity { uid, login_uid, terminal, ancestors }: &Identity) {
        self.number(r#","uid":"#, Some(uid));
        self.number(r#","login_uid":"#, *login_uid);
        self.text(r#","terminal":"#, terminal.as_deref());
        self.syntax(r#","ancestors":["#, 2);
        for (index, Ancestor { pid, name }) in ancestors.iter().enumerate() {
            self.number(if index == 0 { r#"{"pid":"# } else { r#",{"pid":"# }, Some(pid));
            self.text(r#","name":"#, Some(name));
            self.syntax("}", 0);
        }
        self.syntax("]", 0);
    }

    /// Whether no value needed escaping. With no branch for a byte, the loop takes many at a time.
    fn is_plain(&self) -> bool {
        let is_odd = |byte: u8| (byte.wrapping_sub(b' ') > b'~' - b' ') | (byte == b'\\');
        let (mut quotes, mut odd) = (0, 0);
        // A part is short enough to be counted in a byte.
        for part in self.bytes.chunks(224) {
            let take = |(quotes, odd): (u8, u8), byte: &u8| {
                (quotes + u8::from(*byte == b'"'), odd | u8::from(is_odd(*byte)))
            };
            let found = part.iter().fold((0, 0), take);
            (quotes, odd) = (quotes + usize::from(found.0), odd | found.1);
        }
        odd == 0 && quotes == self.quotes
    }
}

/// Returns whether `bytes` now holds what serde would have made of the record.
pub fn write(record: &Record, bytes: &mut Vec<u8>) -> bool {
    let Record { schema, seq, time, occurred, node, body: Body::Event(event) } = record else { return false };
    let Event {
        event,
        message,
        workload,
        actor,
        cgroup,
        file,
        observed,
        previous,
        errno,
        duration_ms,
        unjudged,
    } = &**event;
    // These are rare.
    let has_callers =
        |actor: &Actor| actor.request.as_ref().is_some_and(|request| **request != Default::default());
    if *unjudged || actor.as_ref().is_some_and(has_callers) {
        return false;
    }
    bytes.clear();
    let mut line = Line { bytes, quotes: 0 };
    line.number(r#"{"schema":"#, Some(schema));
    line.number(r#","seq":"#, Some(seq));
    line.text(r#","time":"#, Some(time));
    line.text(r#","occurred":"#, *occurred);
    line.text(r#","node":"#, Some(node));
    line.syntax(r#","type":"event","event":"#, 8);
    let _ = serde_json::to_writer(&mut *line.bytes, event);
    line.text(r#","message":"#, Some(message));
    line.workload(workload.as_deref());
    line.actor(actor.as_ref());
    line.text(r#","cgroup":"#, cgroup.as_deref());
    line.text(r#","file":"#, file.as_deref());
    line.text(r#","observed":"#, observed.as_deref());
    line.text(r#","previous":"#, previous.as_deref());
    line.number(r#","errno":"#, *errno);
    line.number(r#","duration_ms":"#, *duration_ms);
    line.syntax("}", 0);
    line.is_plain()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzz_the_short_way_to_a_line() {
        let full = r#"{"event":"task-move","message":"m","workload":{"name":"a","namespace":"b","pod":"c",
            "container":"d","pod_uid":"e","job":"f","group":"g","task":"h","allocation":"i","container_id":"j",
            "authority":"w","domain":"x","cgroup":"k"},"actor":{"pid":1,"name":"l","executable":"n","parent":"o","parent_pid":2,"cgroup":"p",
            "uid":5,"login_uid":6,"terminal":"t","ancestors":[{"pid":7,"name":"u"},{"pid":8,"name":"v"}]},
            "cgroup":"q","file":"r","observed":"s","errno":-3,"duration_ms":4}"#;
        let bare = r#"{"event":"cpuset-write","message":"m"}"#;
        crate::fuzz::bytes(&[full.as_bytes(), bare.as_bytes()], |json| {
            serde_json::from_slice(json).is_ok_and(is_written)
        });
        let quotes = "\"".repeat(256 * 16);
        for text in ["\"", r#"x","seq":"7"#, "\\", "\n", "\x7f", "\u{202e}", &quotes] {
            assert!(!is_written(Event { file: Some(text.into()), ..serde_json::from_str(bare).unwrap() }));
        }
    }

    fn is_written(event: Event) -> bool {
        let record = Record {
            schema: 1,
            seq: 7,
            time: "t",
            occurred: Some("o"),
            node: "n",
            body: &Body::Event(event.into()),
        };
        let (mut line, by_serde) = (Vec::new(), serde_json::to_vec(&record).unwrap());
        let is_plain = by_serde.iter().all(|byte| *byte < 0x7f && *byte != b'\\');
        assert_eq!(write(&record, &mut line).then_some(line), is_plain.then_some(by_serde));
        is_plain
    }
}
