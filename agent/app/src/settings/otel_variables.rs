//! What the `OTEL_EXPORTER_OTLP_*` variables add to the OTLP sinks. They make no sink, and a sink's own keys win.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use http::{HeaderMap, HeaderName, HeaderValue, Uri, header};
use percent_encoding::percent_decode_str;

use super::sink::{Sink, SinkKind, parse_http_url};
use crate::clients::http::host_and_port;
use crate::host::container;

/// These describe the body, which the agent makes.
const OWN_HEADERS: [HeaderName; 3] =
    [header::CONTENT_LENGTH, header::CONTENT_ENCODING, header::TRANSFER_ENCODING];
/// These hold for one server, and are kept from any other.
const FOR_ONE_SERVER: [&str; 4] = ["HEADERS", "CERTIFICATE", "CLIENT_CERTIFICATE", "CLIENT_KEY"];

#[derive(Clone, Debug, Default)]
pub struct Otel {
    pub(super) endpoint: Option<Uri>,
    pub headers: HeaderMap,
    pub timeout: Option<Duration>,
    pub uses_gzip: bool,
    /// Each names a variable that cannot be used.
    pub problems: Vec<String>,
}

struct Variables<'a>(&'a dyn Fn(&str) -> Option<String>);

impl Variables<'_> {
    /// Returns the name and the value. The form for logs replaces the general one.
    fn get(&self, option: &str) -> Option<(String, String)> {
        let names = ["LOGS_", ""].map(|signal| format!("OTEL_EXPORTER_OTLP_{signal}{option}"));
        names.into_iter().find_map(|name| (self.0)(&name).map(|value| (name, value)))
    }

    fn parse<T>(
        &self,
        option: &str,
        parse: fn(&str, &str) -> Result<T>,
        problems: &mut Vec<String>,
    ) -> Option<T> {
        let (name, value) = self.get(option)?;
        parse(&name, &value).map_err(|error| problems.push(error.to_string())).ok()
    }

    /// Whoever sets a container's variables may well mean the container's files.
    fn file(&self, option: &str) -> Option<PathBuf> {
        let path = PathBuf::from(self.get(option)?.1);
        Some(Some(container::own_file(&path)).filter(|own| own.exists()).unwrap_or(path))
    }
}

fn endpoint(name: &str, value: &str) -> Result<Uri> {
    let url = parse_http_url(name, value)?;
    if name.ends_with("LOGS_ENDPOINT") {
        return Ok(url);
    }
    let query = url.query().map(|query| format!("?{query}")).unwrap_or_default();
    let path = format!("{}/v1/logs{query}", url.path().trim_end_matches('/'));
    let mut parts = url.into_parts();
    parts.path_and_query =
        Some(path.parse().with_context(|| format!("{name} has a path that cannot be used"))?);
    Ok(Uri::from_parts(parts)?)
}

/// An error gives only the place of a pair, since any part of it can be a secret.
fn headers(name: &str, list: &str) -> Result<HeaderMap> {
    let parse = |pair: &str| {
        let (key, value) = pair.split_once('=')?;
        let mut value = HeaderValue::from_bytes(&Vec::from_iter(percent_decode_str(value.trim()))).ok()?;
        value.set_sensitive(true);
        Some((key.trim().parse::<HeaderName>().ok()?, value))
    };
    let mut headers = HeaderMap::new();
    for (pair, place) in list.split(',').zip(1..).filter(|(pair, _)| !pair.trim().is_empty()) {
        let (key, value) =
            parse(pair).with_context(|| format!("entry {place} of {name} is not a header as NAME=VALUE"))?;
        ensure!(!OWN_HEADERS.contains(&key), "{name} may not set {key}");
        headers.try_append(key, value).with_context(|| format!("{name} has too many entries"))?;
    }
    Ok(headers)
}

/// By the specification, zero means no limit.
fn timeout(name: &str, value: &str) -> Result<Duration> {
    let millis =
        value.parse().with_context(|| format!("{name} is {value:?}, and not a number of milliseconds"))?;
    Ok(if millis == 0 { Duration::MAX } else { Duration::from_millis(millis) })
}

fn is_gzip(name: &str, value: &str) -> Result<bool> {
    match &*value.to_ascii_lowercase() {
        "gzip" => Ok(true),
        "none" => Ok(false),
        _ => bail!("{name} is {value:?}, and only gzip and none are supported"),
    }
}

fn protocol(name: &str, value: &str) -> Result<()> {
    ensure!(
        value.eq_ignore_ascii_case("http/protobuf"),
        "{name} is {value:?}, and only http/protobuf is supported"
    );
    Ok(())
}

/// Returns what makes a server the same one: the scheme, the host and the port.
fn origin(url: &Uri) -> Option<(String, String, u16)> {
    let (host, port) = host_and_port(url)?;
    Some((url.scheme_str()?.to_owned(), host.to_ascii_lowercase(), port))
}

fn add_what_is_for_its_server(sink: &mut Sink, variables: &Variables) {
    let problems = &mut sink.otel.problems;
    variables.parse("PROTOCOL", protocol, problems);
    sink.otel.headers = variables.parse("HEADERS", headers, problems).unwrap_or_default();
    sink.ca_file = sink.ca_file.take().or_else(|| variables.file("CERTIFICATE"));
    if sink.cert_file.is_none() && sink.key_file.is_none() {
        match (variables.file("CLIENT_CERTIFICATE"), variables.file("CLIENT_KEY")) {
            (cert, key) if cert.is_some() == key.is_some() => (sink.cert_file, sink.key_file) = (cert, key),
            _ => problems.push(
                "OTEL_EXPORTER_OTLP_CLIENT_CERTIFICATE and OTEL_EXPORTER_OTLP_CLIENT_KEY go together".into(),
            ),
        }
    }
}

pub(super) fn apply(sinks: &mut [Sink], read: &dyn Fn(&str) -> Option<String>) {
    let (variables, mut of_endpoint) = (Variables(read), Vec::new());
    let named = variables.parse("ENDPOINT", endpoint, &mut of_endpoint);
    let mut sinks: Vec<_> = sinks.iter_mut().filter(|sink| sink.kind == SinkKind::Otlp).collect();
    let origin_of = |sink: &Sink| origin(&sink.http_url().ok()?);
    let have_one_server =
        sinks.windows(2).all(|pair| matches!(pair, [one, next] if origin_of(one) == origin_of(next)));
    for sink in &mut sinks {
        let mut problems = of_endpoint.clone();
        let timeout = variables.parse("TIMEOUT", timeout, &mut problems);
        let uses_gzip = variables.parse("COMPRESSION", is_gzip, &mut problems).unwrap_or(false);
        sink.otel = Otel { endpoint: named.clone(), headers: HeaderMap::new(), timeout, uses_gzip, problems };
        let is_meant = match &named {
            Some(url) => origin(url) == origin_of(sink),
            None => of_endpoint.is_empty() && have_one_server,
        };
        if is_meant {
            add_what_is_for_its_server(sink, &variables);
        } else if named.is_none() && of_endpoint.is_empty() {
            let unplaced = FOR_ONE_SERVER.into_iter().filter_map(|option| variables.get(option));
            sink.otel.problems.extend(unplaced.map(|(name, _)| {
                format!("{name} could be for any of the OTLP sinks; say which in OTEL_EXPORTER_OTLP_ENDPOINT")
            }));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each sink is given by its keys beside `kind`, and each variable without its prefix.
    fn sinks<const N: usize>(keys: [&str; N], variables: &[(&str, &str)]) -> [Sink; N] {
        let mut sinks = keys.map(|keys| toml::from_str(&format!("kind = 'otlp'\n{keys}")).unwrap());
        apply(&mut sinks, &|name| {
            let option = name.strip_prefix("OTEL_EXPORTER_OTLP_")?;
            variables.iter().find(|(own, _)| *own == option).map(|(_, value)| value.to_string())
        });
        sinks
    }

    #[test]
    fn the_general_endpoint_is_a_base_and_the_one_for_logs_is_whole() {
        let url = |keys, variables: &[_]| sinks([keys], variables)[0].http_url().unwrap().to_string();
        assert_eq!(url("", &[]), "http://localhost:4318/v1/logs");
        assert_eq!(url("", &[("ENDPOINT", "https://a")]), "https://a/v1/logs");
        assert_eq!(url("", &[("ENDPOINT", "http://a:1/base/?k=v")]), "http://a:1/base/v1/logs?k=v");
        assert_eq!(url("", &[("ENDPOINT", "http://a"), ("LOGS_ENDPOINT", "http://b")]), "http://b/");
        assert_eq!(url("url = 'http://own'", &[("LOGS_ENDPOINT", "http://b")]), "http://own/v1/logs");
    }

    #[test]
    fn the_form_for_logs_wins_and_the_sinks_own_keys_over_both() {
        let variables = [
            ("HEADERS", "general=1"),
            ("LOGS_HEADERS", " Authorization = Basic%20YQ== ,b=%2C,"),
            ("TIMEOUT", "1"),
            ("LOGS_TIMEOUT", "2500"),
            ("COMPRESSION", "GZIP"),
            ("CERTIFICATE", "/ca"),
            ("CLIENT_CERTIFICATE", "/cert"),
            ("LOGS_CLIENT_KEY", "/key"),
        ];
        let [bare, own] = sinks(["", "ca_file = 'a'\ncert_file = 'b'\nkey_file = 'c'"], &variables);
        let files =
            |sink: &Sink| [&sink.ca_file, &sink.cert_file, &sink.key_file].map(|file| file.clone().unwrap());
        assert_eq!(
            [files(&bare), files(&own)],
            [["/ca", "/cert", "/key"], ["a", "b", "c"]].map(|all| all.map(PathBuf::from))
        );
        let headers: Vec<_> =
            bare.otel.headers.iter().map(|(key, value)| (key.as_str(), value.to_str().unwrap())).collect();
        assert_eq!(headers, [("authorization", "Basic YQ=="), ("b", ",")]);
        assert_eq!((bare.otel.timeout, bare.otel.uses_gzip), (Some(Duration::from_millis(2500)), true));
    }

    #[test]
    fn headers_and_certificates_go_to_one_server_only() {
        let secrets = [("HEADERS", "k=v"), ("CLIENT_CERTIFICATE", "/c"), ("CLIENT_KEY", "/k")];
        let has_secrets = |sink: Sink| !sink.otel.headers.is_empty() || sink.key_file.is_some();
        let with = |endpoint| [&secrets[..], &[("ENDPOINT", endpoint)]].concat();
        let keys = [
            "",
            "url = 'https://A:443/x'",
            "url = 'https://b'",
            "url = 'https://a:1'",
            "url = 'http://a:443'",
        ];
        assert_eq!(sinks(keys, &with("https://a")).map(has_secrets), [true, true, false, false, false]);
        assert_eq!(sinks([keys[2]], &with("a:4317")).map(has_secrets), [false]);
        assert_eq!(sinks([keys[2]], &secrets).map(has_secrets), [true]);
        let unclear = sinks([keys[1], keys[2]], &secrets);
        assert!(unclear[0].otel.problems[0].starts_with("OTEL_EXPORTER_OTLP_HEADERS could be for any"));
        assert_eq!(unclear.map(has_secrets), [false, false]);
    }

    #[test]
    fn a_wrong_variable_is_named_and_stops_only_a_sink_that_has_no_url() {
        for (option, value, told) in [
            ("PROTOCOL", "grpc", "\"grpc\""),
            ("LOGS_PROTOCOL", "http/json", "\"http/json\""),
            ("COMPRESSION", "zstd", "\"zstd\""),
            ("TIMEOUT", "10s", "\"10s\""),
            ("HEADERS", "a=b,Bearer secret", "entry 2"),
            ("HEADERS", "a=secret%0d%0aother: 1", "entry 1"),
            ("HEADERS", "Content-Length=1", "content-length"),
            ("ENDPOINT", "https://me:secret@a", "login"),
            ("LOGS_ENDPOINT", "a/secret", "form"),
            ("CLIENT_KEY", "/k", "together"),
        ] {
            let ([bare], [own]) =
                (sinks([""], &[(option, value)]), sinks(["url = 'http://a'"], &[(option, value)]));
            let message = bare.mistakes().concat();
            assert!(message.contains(&format!("OTLP_{option}")) && message.contains(told), "{message}");
            assert!(!message.contains("secret"), "{message}");
            assert_eq!((own.mistakes(), own.otel.problems), (vec![], vec![message]));
        }
    }
}
