//! Finds where a body ends, as its bytes go by.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Framing {
    /// So many bytes are left.
    Length(u64),
    Chunked(Place),
    UntilClose,
}

/// What comes next in a chunked body. The number is what is known of the chunk's size, or left of its data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    FirstDigit,
    Digits(u64),
    Spaces(u64),
    Extension(u64),
    SizeLf(u64),
    Data(u64),
    DataLf,
    TrailerOrEnd,
    Trailer,
    TrailerLf,
    EndLf,
}

impl Framing {
    pub const CHUNKED: Self = Self::Chunked(Place::FirstDigit);
    pub const OVER: Self = Self::Length(0);

    /// How many of these bytes belong to the body. `None` if its chunks are malformed.
    pub fn scan(&mut self, bytes: &[u8]) -> Option<usize> {
        let mut rest = bytes;
        while let [byte, after @ ..] = rest {
            match self {
                Self::UntilClose => rest = &[],
                Self::Length(0) => break,
                Self::Length(left) | Self::Chunked(Place::Data(left @ 1..)) => {
                    let skipped = (*left).min(rest.len() as u64);
                    *left -= skipped;
                    rest = &rest[skipped as usize..];
                }
                Self::Chunked(Place::EndLf) if *byte == b'\n' => {
                    (*self, rest) = (Self::OVER, after)
                }
                Self::Chunked(place) => (*place, rest) = (place.after(*byte)?, after),
            }
        }
        Some(bytes.len() - rest.len())
    }
}

impl Place {
    /// Every line must end in CRLF. Parsers differ about a bare LF, which is what smuggling feeds on.
    fn after(self, byte: u8) -> Option<Self> {
        use Place::*;
        let digit = || char::from(byte).to_digit(16).map(u64::from);
        Some(match (self, byte) {
            (SizeLf(0) | TrailerLf, b'\n') => TrailerOrEnd,
            (SizeLf(size), b'\n') => Data(size),
            (DataLf, b'\n') => FirstDigit,
            (SizeLf(_) | DataLf | TrailerLf | EndLf, _) | (_, b'\n') => return None,
            (FirstDigit, _) => Digits(digit()?),
            (Digits(size) | Spaces(size) | Extension(size), b'\r') => SizeLf(size),
            (Digits(size) | Spaces(size), b' ' | b'\t') => Spaces(size),
            (Digits(size) | Spaces(size), b';') | (Extension(size), _) => Extension(size),
            (Digits(size), _) => Digits(size.checked_mul(16)? + digit()?),
            (Data(_), b'\r') => DataLf,
            (Spaces(_) | Data(_), _) => return None,
            (TrailerOrEnd, b'\r') => EndLf,
            (Trailer, b'\r') => TrailerLf,
            (TrailerOrEnd | Trailer, _) => Trailer,
        })
    }
}

/// The number in a `Content-Length`, which has digits and nothing else.
pub fn stated_length(value: &[u8]) -> Option<u64> {
    let append = |number: u64, byte: &u8| {
        number
            .checked_mul(10)?
            .checked_add(char::from(*byte).to_digit(10)?.into())
    };
    value
        .iter()
        .try_fold(0, append)
        .filter(|_| !value.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_chunked_body_ends_at_the_same_byte_however_the_reads_fall() {
        let body = b"5\r\n0\r\n\r\n\r\n0A \t;x=\"y\"\r\n0123456789\r\n00\r\nA: b\r\n\r\n";
        let stream = [&body[..], b"GET / HTTP/1.1\r\n"].concat();
        for size in 1..stream.len() {
            let mut framing = Framing::CHUNKED;
            assert_eq!(
                stream
                    .chunks(size)
                    .map(|it| framing.scan(it).unwrap())
                    .sum::<usize>(),
                body.len()
            );
            assert_eq!(framing, Framing::OVER);
        }
    }

    #[test]
    fn chunks_that_parsers_could_read_differently_are_malformed() {
        let too_large = "10000000000000000\r\n";
        for body in [
            "\r\n", "1\n", "1;x\n", "1 1\r\n", "+1", "0x1", "1\r\nab", "1\r\na\n", "0\r\n\n",
            too_large,
        ] {
            assert_eq!({ Framing::CHUNKED }.scan(body.as_bytes()), None, "{body:?}");
        }
    }

    #[test]
    fn a_length_is_digits_alone() {
        assert_eq!(stated_length(b"007"), Some(7));
        for value in ["", "+1", "-1", "1 ", "1,1", "0x1", "18446744073709551616"] {
            assert_eq!(stated_length(value.as_bytes()), None, "{value:?}");
        }
    }
}
