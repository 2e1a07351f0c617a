//! Escapes what Consul takes raw in a request's target and hyper does not, as in
//! `curl '...?filter=Service=="web"'`. Consul reads both spellings alike.

use percent_encoding::percent_encode_byte;

/// A line's end, and every byte that may need escaping, which includes all that are not ASCII.
const ENDS_PLAIN_LINE: [bool; 256] = {
    let mut table = [true; 256];
    let mut byte = 0_u8;
    while byte.is_ascii() {
        table[byte as usize] = byte == b'\n' || is_misread(byte, true) || is_misread(byte, false);
        byte += 1;
    }
    table
};

/// Mends the request that `unread` starts with, once its whole target is there.
pub fn escape_target(unread: &mut Vec<u8>) {
    if unread
        .iter()
        .find(|byte| ENDS_PLAIN_LINE[usize::from(**byte)])
        .is_none_or(|byte| *byte == b'\n')
    {
        return;
    }
    let mut words = unread.split_inclusive(|byte| matches!(byte, b' ' | b'\n'));
    let (Some(method @ [.., b' ']), Some([target @ .., b' '])) = (words.next(), words.next())
    else {
        return;
    };
    let mut escaped = Vec::new();
    let mut in_query = false;
    for chunk in target.utf8_chunks() {
        for byte in chunk.valid().bytes() {
            in_query |= byte == b'?';
            match is_misread(byte, in_query) {
                true => escaped.extend(percent_encode_byte(byte).bytes()),
                false => escaped.push(byte),
            }
        }
        escaped.extend(
            chunk
                .invalid()
                .iter()
                .flat_map(|byte| percent_encode_byte(*byte).bytes()),
        );
    }
    unread.splice(method.len()..method.len() + target.len(), escaped);
}

/// hyper would cut the target at a `#`, and so name another ID than Consul reads. It refuses the rest.
const fn is_misread(byte: u8, in_query: bool) -> bool {
    matches!(
        (byte, in_query),
        (b'<' | b'>' | b'#', _) | (b'`', false) | (b'"', true)
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    fn escaped(bytes: &[u8]) -> Vec<u8> {
        let mut unread = bytes.to_vec();
        escape_target(&mut unread);
        unread
    }

    #[test]
    fn only_the_target_changes_and_only_once() {
        let once = escaped(b"PUT /\xe9\xc3\xa9\"<`#?f=\"<`>\xff HTTP/1.1\r\nA: \"<\r\n\r\n\"<");
        assert_eq!(
            once,
            "PUT /%E9é\"%3C%60%23?f=%22%3C`%3E%FF HTTP/1.1\r\nA: \"<\r\n\r\n\"<".as_bytes()
        );
        assert_eq!(escaped(&once), once);
    }

    #[test]
    fn a_target_that_may_go_on_is_left_alone() {
        for bytes in [&b"GET /<\xc3"[..], b"GET\n/< HTTP", b"GET /<\r\nA: b"] {
            assert_eq!(escaped(bytes), bytes);
        }
    }
}
