//! HTTP/1.1 as bytes, so that a test sends and sees exactly what it means to.

use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};

use super::Value;

pub trait Stream: Read + Write + Send {}
impl<T: Read + Write + Send> Stream for T {}

/// A request or a response.
#[derive(Clone, Default, PartialEq)]
pub struct Message {
    pub first_line: String,
    pub headers: Vec<(String, String)>,
    pub body: Vec<u8>,
}

impl Message {
    pub fn request(method: &str, target: &str) -> Self {
        Self {
            first_line: format!("{method} {target} HTTP/1.1"),
            ..Self::default()
        }
        .with("Host", "consul")
    }

    pub fn response(status: u16, body: &str) -> Self {
        Self {
            first_line: format!("HTTP/1.1 {status} Scripted"),
            ..Self::default()
        }
        .with_body(body)
    }

    pub fn with(mut self, name: &str, value: &str) -> Self {
        self.headers.push((name.into(), value.into()));
        self
    }

    pub fn with_body(mut self, body: impl Into<Vec<u8>>) -> Self {
        self.body = body.into();
        let is_framing = |name: &str| {
            matches!(
                &*name.to_lowercase(),
                "content-length" | "transfer-encoding"
            )
        };
        self.headers.retain(|(name, _)| !is_framing(name));
        let length = self.body.len().to_string();
        self.with("Content-Length", &length)
    }

    pub fn method(&self) -> &str {
        self.first_line.split(' ').next().unwrap()
    }

    pub fn target(&self) -> &str {
        self.first_line.split(' ').nth(1).unwrap()
    }

    pub fn status(&self) -> u16 {
        self.target().parse().unwrap()
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers
            .iter()
            .find(|(it, _)| it.eq_ignore_ascii_case(name))
            .map(|(_, value)| value.as_str())
    }

    /// What the shim says it did.
    pub fn summary(&self) -> &str {
        self.header("X-Consul-Shim").unwrap_or_default()
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).into()
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap_or_else(|_| panic!("no JSON: {self:?}"))
    }

    #[track_caller]
    pub fn is(self, status: u16) -> Self {
        assert_eq!(self.status(), status, "{self:?}");
        self
    }

    #[track_caller]
    pub fn ok(self) -> Self {
        self.is(200)
    }

    #[track_caller]
    pub fn did(self, summary: &str) -> Self {
        assert_eq!(self.summary(), summary, "{self:?}");
        self
    }

    /// For a summary whose other words depend on a race with the agent's own sync.
    #[track_caller]
    pub fn mentions(self, word: &str) -> Self {
        assert!(
            self.summary().split(", ").any(|it| it == word),
            "no {word}: {self:?}"
        );
        self
    }

    #[track_caller]
    pub fn says(self, text: &str) -> Self {
        assert!(self.text().contains(text), "no {text:?}: {self:?}");
        self
    }

    /// Without the spelling and order of header names, and what differs from one hop or moment to the next.
    pub fn essence(&self) -> Self {
        let mut essence = self.clone();
        essence
            .headers
            .iter_mut()
            .for_each(|(name, _)| name.make_ascii_lowercase());
        essence
            .headers
            .retain(|(name, _)| !matches!(name.as_str(), "date" | "connection"));
        essence.headers.sort_by(|a, b| a.0.cmp(&b.0));
        essence
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        let headers: String = self
            .headers
            .iter()
            .map(|(name, value)| format!("{name}: {value}\r\n"))
            .collect();
        [
            format!("{}\r\n{headers}\r\n", self.first_line).as_bytes(),
            &self.body,
        ]
        .concat()
    }
}

impl std::fmt::Debug for Message {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(
            out,
            "{} {:?} {:.600}",
            self.first_line,
            self.headers,
            self.text()
        )
    }
}

pub struct Connection(BufReader<Box<dyn Stream>>);

impl Connection {
    pub fn over(stream: impl Stream + 'static) -> Self {
        Self(BufReader::new(Box::new(stream)))
    }

    pub fn write(&mut self, bytes: impl AsRef<[u8]>) -> io::Result<()> {
        self.0.get_mut().write_all(bytes.as_ref())
    }

    pub fn exchange(&mut self, request: &Message) -> io::Result<Message> {
        self.write(request.to_bytes())?;
        if request.method() == "HEAD" {
            self.read_head()
        } else {
            self.read()
        }
    }

    pub fn read(&mut self) -> io::Result<Message> {
        let mut message = self.read_head()?;
        if message.header("Transfer-Encoding").is_some() {
            while let chunk @ [_, ..] = &self.read_chunk()?[..] {
                message.body.extend(chunk);
            }
        } else if let Some(length) = message.header("Content-Length") {
            message.body = self.read_exactly(length.parse().unwrap())?;
        }
        Ok(message)
    }

    pub fn read_head(&mut self) -> io::Result<Message> {
        let mut message = Message {
            first_line: self.read_line()?,
            ..Message::default()
        };
        while let Some((name, value)) = self.read_line()?.split_once(':') {
            message.headers.push((name.into(), value.trim().into()));
        }
        Ok(message)
    }

    /// Empty at the end of the body.
    pub fn read_chunk(&mut self) -> io::Result<Vec<u8>> {
        let length = usize::from_str_radix(&self.read_line()?, 16).map_err(io::Error::other)?;
        let chunk = self.read_exactly(length)?;
        self.read_line()?;
        Ok(chunk)
    }

    pub fn read_exactly(&mut self, length: usize) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; length];
        self.0.read_exact(&mut bytes)?;
        Ok(bytes)
    }

    /// Whether the other side closes the connection before the read timeout.
    pub fn gets_closed(&mut self) -> bool {
        !io::copy(&mut self.0, &mut io::sink())
            .is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
    }

    fn read_line(&mut self) -> io::Result<String> {
        let mut line = String::new();
        self.0.read_line(&mut line)?;
        Ok(line
            .strip_suffix("\r\n")
            .ok_or(ErrorKind::UnexpectedEof)?
            .into())
    }
}
