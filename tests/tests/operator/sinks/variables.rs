//! OpenTelemetry's and the proxy variables. Only the test's own proxy knows the names under `.test`.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex};
use std::thread;

use allocguard_tests::harness::wait_until;

use super::{from_otlp, make_certificate, start_receiver};
use crate::{Host, Running, free_address, get};

type Heads = Arc<Mutex<Vec<String>>>;

/// Leads each CONNECT to `receiver`, and answers anything else with a 404. Returns its address and what it is asked.
fn start_proxy(ip: &str, receiver: &str) -> (String, Heads) {
    let (listener, heads) = (TcpListener::bind((ip, 0)).unwrap(), Heads::default());
    let (address, receiver, seen) =
        (listener.local_addr().unwrap().to_string(), receiver.to_owned(), heads.clone());
    let serve = move |mut client: TcpStream| {
        let lines = BufReader::new(&client).lines().map_while(Result::ok).take_while(|line| !line.is_empty());
        let head: String = lines.map(|line| line + "\n").collect();
        seen.lock().unwrap().push(head.clone());
        if !head.starts_with("CONNECT ") {
            client.write_all(b"HTTP/1.1 404 Not Found\r\nContent-Length: 0\r\n\r\n")?;
            return io::copy(&mut client, &mut io::sink());
        }
        let server = TcpStream::connect(&receiver)?;
        client.write_all(b"HTTP/1.1 200 Connection established\r\n\r\n")?;
        thread::scope(|scope| {
            scope.spawn(|| io::copy(&mut &client, &mut &server).and(server.shutdown(Shutdown::Write)));
            io::copy(&mut &server, &mut &client)
        })
    };
    thread::spawn(move || {
        for client in listener.incoming().flatten() {
            let serve = serve.clone();
            thread::spawn(move || serve(client));
        }
    });
    (address, heads)
}

fn first_with(heads: &Heads, start: &str) -> Option<String> {
    heads.lock().unwrap().iter().find(|head| head.starts_with(start)).cloned()
}

fn start_agent(host: &Host, variables: &[(&str, &str)]) -> Running {
    let (mut command, log) = (host.command("run"), File::create(host.path("log")).unwrap());
    let agent =
        Running(command.envs(variables.iter().copied()).stdout(Stdio::null()).stderr(log).spawn().unwrap());
    wait_until("/readyz", || get(&format!("http://{}/readyz", host.address)).is_some());
    agent
}

#[test]
fn a_sink_follows_the_variables_through_a_proxy_and_their_secrets_go_nowhere_else() {
    let (ip, receiver) = ("127.0.0.23", free_address("127.0.0.23"));
    let ((proxy, asked), (nearby, asked_nearby)) = (start_proxy(ip, &receiver), start_proxy(ip, &receiver));
    let config = format!(
        "[[sink]]\nkind = 'otlp'\n\
         [[sink]]\nname = 'other'\nkind = 'otlp'\nurl = 'http://other.test'\n\
         [[sink]]\nkind = 'webhook'\nurl = 'http://{nearby}/hook'\n"
    );
    let host = Host::new(ip, &config);
    make_certificate(&host, ip);
    let _receiver = start_receiver(&host, &receiver);
    let proxy = format!("http://me:open%20sesame@{proxy}");
    let _agent = start_agent(
        &host,
        &[
            ("OTEL_EXPORTER_OTLP_ENDPOINT", "https://receiver.test"),
            ("OTEL_EXPORTER_OTLP_LOGS_HEADERS", "Authorization=Bearer%20hunter2"),
            ("OTEL_EXPORTER_OTLP_CERTIFICATE", host.path("cert.pem").to_str().unwrap()),
            ("OTEL_EXPORTER_OTLP_COMPRESSION", "gzip"),
            ("HTTPS_PROXY", &proxy),
            ("http_proxy", &proxy),
        ],
    );
    let ready = host.journal().remove(0).0;
    wait_until("the first record", || {
        fs::read_dir(host.path("logs")).into_iter().flatten().any(|file| {
            let body = Command::new("gzip")
                .arg("-d")
                .stdin(File::open(file.as_ref().unwrap().path()).unwrap())
                .output();
            from_otlp(&body.unwrap().stdout).contains(&ready)
        })
    });
    wait_until("the other sinks", || host.run("status -o json").matches("404 Not Found").count() == 2);
    let login = "proxy-authorization: Basic bWU6b3BlbiBzZXNhbWU=\n";
    assert!(first_with(&asked, "CONNECT receiver.test:443 ").unwrap().contains(login));
    let other = first_with(&asked, "POST http://other.test/v1/logs ").unwrap();
    assert!(other.contains(login) && other.contains("content-encoding: gzip\n"));
    let direct = first_with(&asked_nearby, "POST /hook ").unwrap();
    assert!(!direct.contains("authorization") && !direct.contains("gzip"));
    let told = [
        host.run("status -o json"),
        fs::read_to_string(host.path("log")).unwrap(),
        asked.lock().unwrap().concat(),
    ];
    assert!(told.iter().all(|text| !text.contains("hunter2") && !text.contains("sesame")));
}

#[test]
fn the_variables_make_no_sink() {
    let (ip, nowhere) = ("127.0.0.24", free_address("127.0.0.24"));
    let ((proxy, asked), host) = (start_proxy(ip, &nowhere), Host::new(ip, ""));
    let proxy = format!("http://{proxy}");
    let _agent = start_agent(&host, &[("OTEL_EXPORTER_OTLP_ENDPOINT", &proxy), ("HTTPS_PROXY", &proxy)]);
    host.make_records(1);
    assert!(!get(&format!("http://{}/metrics", host.address)).unwrap().contains("sink=\""));
    assert_eq!(*asked.lock().unwrap(), [""; 0]);
}

#[test]
fn a_timeout_is_honoured_and_an_unsupported_protocol_is_named() {
    let never_answers = TcpListener::bind("127.0.0.25:0").unwrap();
    let url = format!("http://{}", never_answers.local_addr().unwrap());
    let variables = [
        ("OTEL_EXPORTER_OTLP_ENDPOINT", &*url),
        ("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc"),
        ("OTEL_EXPORTER_OTLP_TIMEOUT", "250"),
    ];
    let named = "OTEL_EXPORTER_OTLP_PROTOCOL is \"grpc\"";
    let bare = Host::new("127.0.0.25", "[[sink]]\nkind = 'otlp'\n");
    let mut refused = Running(bare.command("run").envs(variables).stderr(Stdio::piped()).spawn().unwrap());
    wait_until("the agent to refuse", || refused.0.try_wait().unwrap().is_some());
    assert!(io::read_to_string(refused.0.stderr.take().unwrap()).unwrap().contains(named));

    let host = Host::new("127.0.0.25", &format!("otlp_url = '{url}'\n"));
    let _agent = start_agent(&host, &variables);
    wait_until("the time limit", || host.run("status -o json").contains("no answer in 0.25 s"));
    wait_until("the warning", || fs::read_to_string(host.path("log")).unwrap().contains(named));
}
