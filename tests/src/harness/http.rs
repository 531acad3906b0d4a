//! What the stand-ins for HTTP servers share.

use std::io::{self, BufRead, Read};

/// The next request's first line and its body, or `None` once the client has gone.
pub fn read_request(client: &mut impl BufRead) -> io::Result<Option<(String, Vec<u8>)>> {
    let head: Vec<_> = client.lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let length = head.iter().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
    let mut body = Vec::new();
    client.take(length.unwrap_or(0)).read_to_end(&mut body)?;
    Ok(head.into_iter().next().map(|request| (request, body)))
}
