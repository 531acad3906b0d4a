//! The HTTP sinks, over TLS, to Debian's `webhook` server. It stores each body, and OpenTelemetry's own
//! definitions decode those of OTLP.

mod syslog;
mod variables;

use std::collections::BTreeMap;
use std::fs;
use std::net::{TcpListener, TcpStream};
use std::process::Stdio;

use allocguard_tests::harness::{Record, expect_valid, lost, sh, wait_until};
use opentelemetry_proto::tonic::collector::logs::v1::ExportLogsServiceRequest;
use opentelemetry_proto::tonic::common::v1::{AnyValue, any_value};
use prost::Message;
use serde_json::{Value, json};

use crate::{Host, Running, free_address, get, seq, tool};

const HOST: &str = "127.0.0.13";

/// Makes `cert.pem` and `key.pem`, for this address and for `receiver.test`.
fn make_certificate(host: &Host, ip: &str) {
    sh(&format!(
        "cd {} && openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=receiver -keyout key.pem \
         -addext subjectAltName=IP:{ip},DNS:receiver.test -addext basicConstraints=CA:FALSE > cert.pem; chmod a+r *.pem",
        host.dir.path().display()
    ));
}

fn start_receiver(host: &Host, address: &str) -> Running {
    let hook = |id: &str, header: &str, secret: &str| {
        let store = format!("mkdir -p {id} && mv \"$BODY\" {id}/");
        json!({
            "id": id, "execute-command": "/bin/sh", "command-working-directory": host.dir.path(),
            "pass-arguments-to-command": [{"source": "string", "name": "-c"}, {"source": "string", "name": store}],
            "pass-file-to-command": [{"source": "raw-request-body", "envname": "BODY"}],
            "include-command-output-in-response": true, "trigger-rule-mismatch-http-response-code": 401,
            "trigger-rule": {"match": {"type": "value", "value": secret, "parameter": {"source": "header", "name": header}}},
        })
    };
    let mut picky = hook("picky", "", "");
    let body = json!({"source": "raw-request-body"});
    picky["trigger-rule"] =
        json!({"not": {"match": {"type": "regex", "regex": "poison", "parameter": body}}});
    picky["trigger-rule-mismatch-http-response-code"] = json!(400);
    let hooks =
        json!([hook("logs", "Authorization", "Bearer hunter2"), hook("hook", "X-Key", "hunter2"), picky]);
    host.write("hooks.json", &hooks.to_string());
    let (ip, port) = address.split_once(':').unwrap();
    let arguments =
        format!("-hooks hooks.json -urlprefix v1 -secure -cert cert.pem -key key.pem -ip {ip} -port {port}");
    let receiver = Running(
        tool("webhook")
            .args(arguments.split(' '))
            .current_dir(&host.dir)
            .stderr(Stdio::null())
            .spawn()
            .unwrap(),
    );
    wait_until("the receiver", || TcpStream::connect(address).is_ok());
    receiver
}

fn from_otlp(body: &[u8]) -> Vec<Value> {
    let text = |text: &str| Some(AnyValue { value: Some(any_value::Value::StringValue(text.into())) });
    let [logs] = &ExportLogsServiceRequest::decode(body).unwrap().resource_logs[..] else { panic!() };
    let resource =
        |key| &logs.resource.as_ref().unwrap().attributes.iter().find(|one| one.key == key).unwrap().value;
    assert_eq!(*resource("service.name"), text("allocguard"));
    let id = resource("service.instance.id").clone().unwrap().value;
    assert!(matches!(id, Some(any_value::Value::StringValue(id)) if id.len() == 36));
    let records = logs.scope_logs.iter().flat_map(|scope| &scope.log_records).map(|log| {
        let Some(any_value::Value::StringValue(line)) = log.body.clone().unwrap().value else { panic!() };
        let record: Value = line.parse().unwrap();
        assert_eq!(
            log.attributes[0].value.clone().unwrap().value,
            record["seq"].as_i64().map(any_value::Value::IntValue)
        );
        assert!(
            log.time_unix_nano > 0
                && (log.severity_text == "WARN") == (record["state"] == "open" || record["type"] == "gap")
        );
        record
    });
    records.collect()
}

/// By `seq`. One that came twice must have been the same.
fn received(host: &Host, id: &str) -> BTreeMap<u64, Value> {
    let bodies =
        fs::read_dir(host.path(id)).into_iter().flatten().map(|file| fs::read(file.unwrap().path()).unwrap());
    let mut all = BTreeMap::new();
    for record in bodies
        .flat_map(|body| if id == "logs" { from_otlp(&body) } else { serde_json::from_slice(&body).unwrap() })
    {
        assert!(
            all.insert(record["seq"].as_u64().unwrap(), record.clone())
                .is_none_or(|earlier| earlier == record)
        );
    }
    all
}

fn wait_for_delivery(host: &Host) -> Vec<Record> {
    let journal = host.journal();
    for id in ["logs", "hook"] {
        wait_until(&format!("each record at {id}"), || {
            let received = received(host, id);
            journal.iter().all(|record| received.get(&seq(record)) == Some(&record.0))
        });
    }
    journal
}

#[test]
fn each_record_arrives_through_outages_and_restarts_beside_a_sink_that_hangs() {
    let (address, never_answers) = (free_address(HOST), TcpListener::bind((HOST, 0)).unwrap());
    let config = format!(
        "[[sink]]\nname = 'hung'\nkind = 'webhook'\nurl = 'http://{}'\n\
         [[sink]]\nkind = 'otlp'\nurl = 'https://{address}'\nca_file = 'cert.pem'\ntoken_file = 'secret'\n\
         [[sink]]\nkind = 'webhook'\nurl = 'https://{address}/v1/hook'\nca_file = 'cert.pem'\nheader_files.X-Key = 'secret'\n\
         [[sink]]\nname = 'untrusted'\nkind = 'webhook'\nurl = 'https://{address}/v1/hook'\n",
        never_answers.local_addr().unwrap()
    );
    let host = Host::new(HOST, &config);
    make_certificate(&host, HOST);
    host.write("secret", "expired\n");
    let (receiver, agent) = (start_receiver(&host, &address), host.start_agent());
    wait_until("the refusals", || host.run("status -o json").matches("401 Unauthorized").count() == 2);
    host.write("secret", "hunter2\r\n");
    wait_for_delivery(&host);

    host.make_records(15);
    drop(receiver);
    host.make_records(15);
    host.write("ledger.toml", "broken");
    wait_until("a finding", || !host.run("events --type finding").is_empty());
    drop(agent);
    let _agent = host.start_agent();
    host.make_records(5);
    let receiver = start_receiver(&host, &address);
    host.make_records(15);
    drop(receiver);
    let _receiver = start_receiver(&host, &address);
    let journal = wait_for_delivery(&host);
    let missed: u64 = journal
        .iter()
        .filter(|one| one.text("type") == "gap" && one.text("stage") == "journal")
        .map(|gap| gap.0["count"].as_u64().unwrap())
        .sum();
    assert!(journal.len() > 50 && journal.len() as u64 + missed == seq(journal.last().unwrap()));
    expect_valid(&journal);

    let lag = |sink: &str, lag: u64| {
        get(&format!("http://{}/metrics", host.address))
            .unwrap()
            .contains(&format!("sink=\"{sink}\"}} {lag}\n"))
    };
    wait_until("the lags", || {
        let last = seq(host.journal().last().unwrap());
        lag("otlp", 0) && lag("hung", last) && lag("untrusted", last)
    });
    let told =
        [host.run("status -o json"), fs::read_to_string(host.path("log")).unwrap(), host.run("events")]
            .concat();
    assert!(told.contains("certificate") && !told.contains("hunter2"));
}

#[test]
fn a_bad_record_is_one_gap_and_plain_http_to_a_tls_port_is_none() {
    let (ip, address) = ("127.0.0.21", free_address("127.0.0.21"));
    let config = |scheme: &str| {
        format!(
            "[[sink]]\nname = 'picky'\nkind = 'webhook'\nurl = 'https://{address}/v1/picky'\nca_file = 'cert.pem'\n\
             [[sink]]\nkind = 'otlp'\nurl = '{scheme}://{address}'\nca_file = 'cert.pem'\ntoken_file = 'secret'\n"
        )
    };
    let host = Host::new(ip, &config("http"));
    make_certificate(&host, ip);
    host.write("secret", "hunter2");
    let (_receiver, _agent) = (start_receiver(&host, &address), host.start_agent());
    host.make_records(3);
    host.run("silence --rule cpu-offline --for 1h --reason poison");
    host.make_records(3);
    wait_until("the gap", || lost(&host.journal(), "sink") > 0);
    wait_until("the refusal", || host.run("status -o json").contains("400 Bad Request to record 1,"));

    let mended =
        fs::read_to_string(host.path("config.toml")).unwrap().replace(&config("http"), &config("https"));
    host.write("config.toml", &mended);
    host.run("reload");
    let journal = host.journal();
    wait_until("each record that a receiver takes", || {
        let (logs, picky) = (received(&host, "logs"), received(&host, "picky"));
        journal.iter().all(|record| {
            logs.contains_key(&seq(record))
                && picky.contains_key(&seq(record)) != record.text("message").contains("poison")
        })
    });
    assert_eq!(lost(&host.journal(), "sink"), 1);
}
