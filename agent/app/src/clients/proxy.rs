//! The HTTP proxy that the standard variables name. Only sinks use it.
//!
//! A message names the variable and never its value, which can hold a password.

use std::net::IpAddr;

use anyhow::{Context, Result, ensure};
use http::{HeaderValue, Request, Uri, header};
use http_body_util::Full;
use hyper::body::Bytes;
use hyper_util::client::proxy::matcher::Matcher;

use super::http::{Place, Reply, Tls, exchange, host_and_port, secure};
use super::tls::{self, Trust};

pub struct Proxy {
    variable: &'static str,
    place: Place,
    login: Option<HeaderValue>,
}

/// A proxy would take such a name for its own machine.
fn is_this_machine(host: &str) -> bool {
    match host.parse::<IpAddr>() {
        Ok(address) => address.to_canonical().is_loopback() || address.is_unspecified(),
        Err(_) => host
            .trim_end_matches('.')
            .rsplit('.')
            .next()
            .is_some_and(|last| last.eq_ignore_ascii_case("localhost")),
    }
}

fn is_exempt(url: &Uri, list: &str) -> bool {
    // The matcher applies `*` to names only, and needs some proxy before it says anything.
    list.split(',').any(|entry| entry.trim() == "*")
        || Matcher::builder().all("http://proxy").no(list).build().intercept(url).is_none()
}

impl Proxy {
    /// A variable that cannot be used is an error, so that records never take a way that the operator has ruled out.
    pub fn for_url(url: &Uri, read: &dyn Fn(&str) -> Option<String>) -> Result<Option<Self>> {
        let own = match url.scheme_str() {
            Some("https") => ["HTTPS_PROXY", "https_proxy"],
            _ => ["HTTP_PROXY", "http_proxy"],
        };
        let first_set =
            |names: [&'static str; 2]| names.into_iter().find_map(|name| Some((name, read(name)?)));
        let Some((variable, value)) = first_set(own).or_else(|| first_set(["ALL_PROXY", "all_proxy"])) else {
            return Ok(None);
        };
        if host_and_port(url).is_some_and(|(host, _)| is_this_machine(&host))
            || first_set(["NO_PROXY", "no_proxy"]).is_some_and(|(_, list)| is_exempt(url, &list))
        {
            return Ok(None);
        }
        let unusable = || format!("{variable} is not of the form http://HOST:PORT or https://HOST:PORT");
        let found = Matcher::builder().all(&value).build().intercept(url).with_context(unusable)?;
        let (scheme, login) = (found.uri().scheme_str().unwrap_or_default(), found.basic_auth().cloned());
        ensure!(
            scheme.starts_with("http"),
            "{variable} names a {scheme} proxy, and only HTTP proxies are supported"
        );
        // After a bare slash in the password, the user's name would pass for the host.
        ensure!(value.contains('@') == login.is_some(), "the login in {variable} must be percent-encoded");
        let (host, port) = host_and_port(found.uri()).with_context(unusable)?;
        let tls = (scheme == "https").then(|| tls::for_host(&host, &Trust::default())).transpose()?;
        Ok(Some(Self { variable, place: Place::Tcp { host, port, tls }, login }))
    }

    /// With `tls` the request goes through a tunnel, and the proxy sees no more than the host and the port.
    pub async fn send(
        &self,
        url: &Uri,
        tls: Option<Tls>,
        mut request: Request<Full<Bytes>>,
    ) -> Result<Reply> {
        if tls.is_none() {
            *request.uri_mut() = url.clone();
            return self.ask(request).await;
        }
        let (host, (_, port)) = url.host().zip(host_and_port(url)).context("the url has no host")?;
        let target = format!("{host}:{port}");
        let reply =
            self.ask(Request::connect(&target).header(header::HOST, &target).body(Full::default())?).await?;
        let status = reply.response.status();
        ensure!(status.is_success(), "the proxy in {} answers {status}", self.variable);
        exchange(secure(reply.into_tunnel().await?, tls).await?, request).await
    }

    async fn ask(&self, mut request: Request<Full<Bytes>>) -> Result<Reply> {
        if let Some(login) = &self.login {
            request.headers_mut().insert(header::PROXY_AUTHORIZATION, login.clone());
        }
        self.place.send(request).await.with_context(|| format!("the proxy in {} fails", self.variable))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the variable that counts, or the error. Nothing is sent.
    fn choice(url: &str, variables: &[(&str, &str)]) -> String {
        let read =
            |name: &str| variables.iter().find(|(own, _)| *own == name).map(|(_, value)| value.to_string());
        match Proxy::for_url(&url.parse().unwrap(), &read) {
            Ok(proxy) => proxy.map_or("direct", |proxy| proxy.variable).to_owned(),
            Err(error) => format!("{error:#}"),
        }
    }

    #[test]
    fn the_schemes_own_variable_wins_in_either_case() {
        let all = [
            ("https_proxy", "p:1"),
            ("HTTP_PROXY", "http://p:2"),
            ("http_proxy", "p:3"),
            ("all_proxy", "p:4"),
        ];
        assert_eq!(
            ["https://a.test", "http://a.test"].map(|url| choice(url, &all)),
            ["https_proxy", "HTTP_PROXY"]
        );
        assert_eq!(choice("https://a.test", &all[1..]), "all_proxy");
        assert_eq!(choice("http://a.test", &all[..1]), "direct");
    }

    #[test]
    fn loopback_and_what_no_proxy_lists_go_direct() {
        let by = |host: &str, list| {
            choice(&format!("http://{host}:1"), &[("ALL_PROXY", "p:1"), ("no_proxy", list)])
        };
        for host in
            ["LocalHost", "a.localhost.", "127.9.0.1", "[::1]", "[::ffff:127.0.0.1]", "a.b.test", "192.0.2.7"]
        {
            assert_eq!(by(host, "b.test, 192.0.2.0/25"), "direct", "{host}");
        }
        for host in ["localhost.test", "ab.test", "192.0.2.200"] {
            assert_eq!([by(host, "b.test, 192.0.2.0/25"), by(host, "*")], ["ALL_PROXY", "direct"], "{host}");
        }
    }

    #[test]
    fn a_proxy_that_cannot_be_used_is_named_without_its_password() {
        for value in
            ["socks5://me:secret@p:1", "ftp://me:secret@p", "http://me:1/secret@p", "http://me:secret@p:x"]
        {
            let error = choice("https://a.test", &[("HTTPS_PROXY", value)]);
            assert!(error.contains("HTTPS_PROXY ") && !error.contains("secret"), "{error}");
        }
    }
}
