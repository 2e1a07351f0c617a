//! Escapes what Consul takes raw in a request's target and hyper refuses, as in
//! `curl '...?filter=Service=="web"'`.
//!
//! Only a connection's first line is known to be a request line without parsing
//! the stream a second time. Clients that reuse connections escape for themselves.

use tokio::io::ReadBuf;

#[derive(Default)]
pub struct FirstLine {
    part: Part,
    /// What escaping pushed out of the reader's buffer.
    overflow: Vec<u8>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Part {
    #[default]
    Path,
    Query,
    Over,
}

impl FirstLine {
    pub fn has_overflow(&self) -> bool {
        !self.overflow.is_empty()
    }

    /// Escapes what was read into `buffer` after `start`, or fills it with the overflow.
    pub fn mend(&mut self, buffer: &mut ReadBuf<'_>, start: usize) {
        if self.part == Part::Over && !self.has_overflow() {
            return;
        }
        let mut mended = std::mem::take(&mut self.overflow);
        for &byte in &buffer.filled()[start..] {
            match (self.part, byte) {
                (Part::Path, b'<' | b'>' | b'`') | (Part::Query, b'<' | b'>' | b'"') => {
                    mended.extend(percent_encoding::percent_encode_byte(byte).bytes());
                    continue;
                }
                (Part::Path, b'?') => self.part = Part::Query,
                (_, b'\n') => self.part = Part::Over,
                _ => {}
            }
            mended.push(byte);
        }
        buffer.set_filled(start);
        self.overflow = mended.split_off(mended.len().min(buffer.remaining()));
        buffer.put_slice(&mended);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_first_line_changes_however_the_reads_fall() {
        let sent = b"PUT /a\"<`?f=\"<`> HTTP/1.1\r\nA: \"<\r\n\r\n\"<";
        for size in 1..60 {
            let (mut line, mut chunks, mut received) = (FirstLine::default(), sent.chunks(size), Vec::new());
            while let Some(chunk) = if line.has_overflow() { Some(&[][..]) } else { chunks.next() } {
                let mut room = vec![0; size];
                let mut buffer = ReadBuf::new(&mut room);
                buffer.put_slice(chunk);
                line.mend(&mut buffer, 0);
                received.extend_from_slice(buffer.filled());
            }
            assert_eq!(received, b"PUT /a\"%3C%60?f=%22%3C`%3E HTTP/1.1\r\nA: \"<\r\n\r\n\"<");
        }
    }
}
