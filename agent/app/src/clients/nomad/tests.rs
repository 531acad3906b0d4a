//! What a real Nomad cannot be made to do on demand, from a scripted one on loopback.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::sync::mpsc;

use serde_json::{Value, json};

use super::*;

const TOKEN: &str = "8f0c-secret";

/// The status, the index and the body.
type Answer = (u16, u64, String);

fn variables(pairs: &[(&str, &str)]) -> Variables {
    Variables::new(pairs.iter().map(|(name, value)| (name.to_string(), value.to_string())), None)
}

/// Answers each request for allocations with the next answer that it is sent.
fn scripted() -> (Api, mpsc::Sender<Answer>) {
    let (listener, (sender, answers)) = (TcpListener::bind("127.0.0.1:0").unwrap(), mpsc::channel());
    let address = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            let lines = BufReader::new(&client).lines().map_while(Result::ok);
            let head: String = lines.take_while(|line| !line.is_empty()).collect();
            let (status, index, body) = match head.split(' ').nth(1).unwrap_or_default() {
                _ if !head.contains(TOKEN) => (403, 0, String::new()),
                "/v1/agent/self" => (200, 0, json!({"stats": {"client": {"node_id": "n1"}}}).to_string()),
                "/v1/node/n1" => (200, 1, json!({"ID": "n1", "NodeResources": null}).to_string()),
                _ => answers.recv()?,
            };
            let _ = write!(
                client,
                "HTTP/1.1 {status} X\r\nX-Nomad-Index: {index}\r\nConnection: close\r\n\r\n{body}"
            );
        }
        anyhow::Ok(())
    });
    (Api::follow(variables(&[("NOMAD_ADDR", &address), ("NOMAD_TOKEN", TOKEN)]), || None).unwrap(), sender)
}

fn allocation(id: &str, status: &str) -> Value {
    json!({"ID": id, "JobID": "j", "TaskGroup": "g", "ClientStatus": status, "Job": null, "TaskStates": null,
        "AllocatedResources": {"Tasks": {"t": {"Cpu": {"ReservedCores": [2, 3]}, "Devices": null}}}})
}

/// The ids and the problem, once this answer has been taken in.
async fn after(
    api: &mut Api,
    script: &mpsc::Sender<Answer>,
    answer: Answer,
) -> (Vec<String>, Option<String>) {
    let state = |known: &Snapshot| (known.read_at, known.problem.clone());
    let before = state(&api.snapshot());
    script.send(answer).unwrap();
    let known = api.snapshot.wait_for(|known| state(known) != before).await.unwrap();
    (known.allocations.iter().map(|one| one.id.clone()).collect(), known.problem.clone())
}

#[tokio::test]
async fn live_allocations_that_go_with_a_falling_index_are_kept_as_lost() {
    let (mut api, script) = scripted();
    let (live, ended) = (allocation("a", "running"), allocation("b", "complete"));
    for (index, list, lost) in [
        (9, json!([live, ended]), 0),
        (7, json!([live]), 0),
        (1, Value::Null, 1),
        (2, json!([]), 1),
        (7, json!([live]), 0),
    ] {
        after(&mut api, &script, (200, index, list.to_string())).await;
        let known = api.snapshot();
        assert_eq!(
            (known.lost.len(), known.allocation("a").unwrap().tasks[0].cores.to_string()),
            (lost, "2-3".into())
        );
    }
}

#[tokio::test]
async fn a_bad_answer_keeps_the_allocations_and_shows_no_secret() {
    let (mut api, script) = scripted();
    after(&mut api, &script, (200, 9, json!([allocation("a", "running")]).to_string())).await;
    for (answer, cause) in [
        ((403, 0, format!("no such token: {TOKEN}")), "403"),
        ((500, 0, "No cluster leader".into()), "No cluster leader"),
        ((200, 10, json!([TOKEN]).to_string()), "not of Nomad's form"),
    ] {
        let (ids, problem) = after(&mut api, &script, answer).await;
        let problem = problem.unwrap();
        assert!(ids == ["a"] && problem.contains(cause) && !problem.contains(TOKEN), "{problem}");
    }
    assert_eq!(after(&mut api, &script, (200, 11, "[]".into())).await, (Vec::new(), None));
}

#[test]
fn unusable_variables_are_named_and_not_repeated() {
    for (name, value, cause) in [
        ("NOMAD_ADDR", "me:secret@host:4646", "NOMAD_ADDR is not of the form"),
        ("NOMAD_TOKEN", "Secret ID = secret", "NOMAD_TOKEN must hold"),
        ("NOMAD_CACERT", "/nowhere/ca.pem", "cannot use /nowhere/ca.pem"),
        ("NOMAD_CLIENT_CERT", "/nowhere/cli.pem", "go together"),
    ] {
        let error = format!("{:#}", Endpoint::new(&variables(&[(name, value)]), None).err().unwrap());
        assert!(
            error.contains(cause) && !error.contains("= secret") && !error.contains(":secret"),
            "{error}"
        );
    }
}

#[test]
fn fuzz_nomads_answers() {
    let task = json!({"Name": "t", "Driver": "docker", "Lifecycle": {"Hook": "prestart"}, "CSIPluginConfig": {"ID": "p"}});
    let mut whole = allocation("a", "running");
    whole["Job"] = json!({"TaskGroups": [{"Name": "g", "Tasks": [task]}]});
    let node = json!({"ID": "n", "Attributes": {"nomad.version": "1.6.3+ent"}, "NodeResources": {
        "Cpu": {"ReservableCpuCores": [0, 63, 64]}, "Devices": [{"Vendor": "v", "Instances": [{"ID": "d"}]}]}});
    crate::fuzz::text(&[&whole.to_string(), &node.to_string()], |text| {
        serde_json::from_str::<Allocation>(text).is_ok()
            || serde_json::from_str::<Node>(text).is_ok_and(|node| node.is_older_than([1, 7]))
    });
}
