//! The first message of an NRI plugin: a ttrpc request, inside the frames of NRI's multiplexer.

use prost::Message;

const MUX_HEADER: usize = 8;
const TTRPC_HEADER: usize = 10;
/// The multiplexer's stream on which a plugin calls the runtime.
const RUNTIME_STREAM: u32 = 2;
const REQUEST: u8 = 1;

#[derive(Message)]
struct Request {
    #[prost(string, tag = "1")]
    service: String,
    #[prost(string, tag = "2")]
    method: String,
    #[prost(bytes, tag = "3")]
    payload: Vec<u8>,
}

#[derive(Message)]
struct Registration {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(string, tag = "2")]
    index: String,
}

fn word(bytes: &[u8], at: usize) -> Option<u32> {
    Some(u32::from_be_bytes(*bytes.get(at..)?.first_chunk()?))
}

/// The plugin's index and name, once the `sent` bytes hold its whole registration.
pub fn registered_name(mut sent: &[u8]) -> Option<String> {
    let mut stream = Vec::new();
    while let Some((id, length)) = word(sent, 0).zip(word(sent, 4)) {
        let body = sent.get(MUX_HEADER..)?;
        let (payload, rest) = body.split_at(body.len().min(length as usize));
        stream.extend(payload.iter().filter(|_| id == RUNTIME_STREAM));
        sent = rest;
    }
    let message = stream.get(TTRPC_HEADER..)?.get(..word(&stream, 0)? as usize)?;
    let request = Request::decode(message).ok().filter(|_| stream.get(8) == Some(&REQUEST))?;
    let is_registration = request.service.starts_with("nri.") && request.method == "RegisterPlugin";
    let Registration { name, index } =
        Registration::decode(&*request.payload).ok().filter(|_| is_registration)?;
    Some(format!("{index}-{name}"))
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    fn message(method: &str, index: &str, name: &str) -> Vec<u8> {
        let payload = Registration { name: name.into(), index: index.into() }.encode_to_vec();
        let mut body =
            Request { service: "nri.pkg.api.v1alpha1.Runtime".into(), method: method.into(), payload }
                .encode_to_vec();
        // A deadline, as Go's client adds.
        body.extend([0x20, 0x80, 0xe4, 0x97, 0xd0, 0x12]);
        [&(body.len() as u32).to_be_bytes()[..], &[0, 0, 0, 1, REQUEST, 0], &body].concat()
    }

    fn frame(id: u32, payload: &[u8]) -> Vec<u8> {
        [&id.to_be_bytes()[..], &(payload.len() as u32).to_be_bytes(), payload].concat()
    }

    proptest! {
        #[test]
        fn a_registration_is_read_however_it_is_framed(
            index in "[0-9]{2}", name in "\\PC{1,40}", size in 1_usize..200,
            other in vec(any::<u8>(), 0..20), after in vec(any::<u8>(), 0..40),
        ) {
            let pieces = message("RegisterPlugin", &index, &name);
            let sent: Vec<_> = pieces.chunks(size).flat_map(|piece| [frame(1, &other), frame(2, piece)].concat()).collect();
            prop_assert_eq!(registered_name(&[&sent[..], &after].concat()), Some(format!("{index}-{name}")));
            for cut in 0..sent.len() {
                prop_assert_eq!(registered_name(&sent[..cut]), None);
            }
        }

        #[test]
        fn no_other_call_or_stream_is_one(method in "[A-Za-z]{0,13}", stream in 3_u32..) {
            prop_assert_eq!(registered_name(&frame(2, &message(&method, "00", "a"))), None);
            prop_assert_eq!(registered_name(&frame(stream, &message("RegisterPlugin", "00", "a"))), None);
        }

        #[test]
        fn noise_is_none(noise in vec(any::<u8>(), 0..400)) {
            prop_assert_eq!(registered_name(&noise), None);
            prop_assert_eq!(registered_name(&frame(2, &noise)), None);
        }
    }

    #[test]
    fn fuzz_nri_frames() {
        let sample = [frame(1, b"other"), frame(2, &message("RegisterPlugin", "00", "plugin"))].concat();
        crate::fuzz::bytes(&[&sample], |bytes| registered_name(bytes).is_some());
    }
}
