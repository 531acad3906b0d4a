//! Each way to syslog, to Debian's rsyslog, which writes down how it has parsed each message.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::process::Stdio;

use allocguard_tests::harness::wait_until;
use serde_json::Value;

use super::make_certificate;
use crate::{Host, Running, free_address, seq, tool};

const HOST: &str = "127.0.0.22";
const WAYS: [&str; 4] = ["local", "udp", "tcp", "tls"];

/// TCP's port serves UDP too. Over TLS, only a client with the certificate is let in.
fn start_rsyslog(host: &Host, plain: &str, secure: &str) -> Running {
    let (dir, [port, tls_port]) =
        (host.dir.path().display(), [plain, secure].map(|one| one.split_once(':').unwrap().1));
    let rules = WAYS.map(|way| {
        format!(
            r#"ruleset(name="{way}") {{ action(type="omfile" file="{dir}/{way}.log" template="parsed") }}"#
        )
    });
    let config = format!(
        r#"global(workDirectory="{dir}" net.enableDNS="off" defaultNetstreamDriverCAFile="{dir}/cert.pem"
                  defaultNetstreamDriverCertFile="{dir}/cert.pem" defaultNetstreamDriverKeyFile="{dir}/key.pem")
           module(load="imuxsock" SysSock.Use="off") module(load="imudp") module(load="imtcp")
           template(name="parsed" type="string" string="%syslogfacility-text%.%syslogseverity-text% %app-name% %msg%\n")
           {}
           input(type="imuxsock" Socket="{dir}/log.sock" ruleset="local")
           input(type="imudp" address="{HOST}" port="{port}" ruleset="udp")
           input(type="imtcp" address="{HOST}" port="{port}" ruleset="tcp")
           input(type="imtcp" address="{HOST}" port="{tls_port}" ruleset="tls"
                 StreamDriver.Name="ossl" StreamDriver.Mode="1" StreamDriver.AuthMode="x509/certvalid")
           action(type="omfile" file="{dir}/rsyslog.log")
        "#,
        rules.join("\n")
    );
    host.write("rsyslog.conf", &config);
    let mut command = tool("../sbin/rsyslogd");
    let libraries = Path::new(command.get_program()).with_file_name("../lib/x86_64-linux-gnu");
    command
        .args(["-n", "-iNONE", "-f"])
        .arg(host.path("rsyslog.conf"))
        .arg("-M")
        .arg(libraries.join("rsyslog"));
    Running(command.env("LD_LIBRARY_PATH", libraries).stderr(Stdio::null()).spawn().unwrap())
}

/// By `seq`, each record with its facility and severity.
fn received(host: &Host, way: &str) -> BTreeMap<u64, (String, Value)> {
    let log = fs::read_to_string(host.path(&format!("{way}.log"))).unwrap_or_default();
    let parse = |line: &str| {
        let (priority, text) =
            line.split_once(" allocguard ").unwrap_or_else(|| panic!("not the agent's: {line}"));
        let record: Value = text.parse().unwrap();
        (record["seq"].as_u64().unwrap(), (priority.to_owned(), record))
    };
    log.split_inclusive('\n').filter(|line| line.ends_with('\n')).map(parse).collect()
}

#[test]
fn rsyslog_gets_each_record_whole_though_it_starts_late() {
    let (plain, secure) = (free_address(HOST), free_address(HOST));
    let host = Host::new(HOST, "");
    let urls = [
        format!("'unix://{}'", host.path("log.sock").display()),
        format!("'udp://{plain}'"),
        format!("'tcp://{plain}'"),
        format!("'tls://{secure}'\nca_file = 'cert.pem'\ncert_file = 'cert.pem'\nkey_file = 'key.pem'"),
    ];
    let mut config = fs::read_to_string(host.path("config.toml")).unwrap();
    for (way, url) in WAYS.iter().zip(urls) {
        config += &format!("[[sink]]\nname = '{way}'\nkind = 'syslog'\nfacility = 'authpriv'\nurl = {url}\n");
    }
    config += &format!(
        "[[sink]]\nname = 'stranger'\nkind = 'syslog'\nurl = 'tls://{secure}'\nca_file = 'cert.pem'\n"
    );
    host.write("config.toml", &config);
    make_certificate(&host, HOST);
    let _agent = host.start_agent();
    host.make_records(5);
    wait_until("the failures", || {
        host.run("status -o json").matches("records behind: cannot reach").count() == 5
    });

    let _rsyslog = start_rsyslog(&host, &plain, &secure);
    host.run("silence --rule cpu-offline --for 1h --reason ü\n<0>sshd:forged");
    host.write("ledger.toml", "broken");
    wait_until("a finding", || !host.run("events --type finding").is_empty());
    let journal = host.journal();
    for way in WAYS {
        wait_until(way, || journal.iter().all(|record| received(&host, way).contains_key(&seq(record))));
        let received = received(&host, way);
        for record in &journal {
            let priority = if record.text("state") == "open" { "authpriv.warning" } else { "authpriv.info" };
            assert_eq!(received[&seq(record)], (priority.to_owned(), record.0.clone()), "{way}");
        }
    }
    wait_until("the server to turn the stranger away, and the others to recover", || {
        let status = host.run("status -o json");
        status.matches("records behind").count() == 1 && !status.contains("Connection refused")
    });
    assert_eq!(fs::read_to_string(host.path("state/cursors/stranger")).unwrap(), "0\n");
}
