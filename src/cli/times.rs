//! Times as operators type and read them.

use jiff::tz::TimeZone;
use jiff::{Span, Timestamp, ZonedDateTime, civil};

/// A time with no offset is this host's local time.
pub(super) fn moment(text: &str) -> Result<Timestamp, &'static str> {
    let text = text.trim();
    let local = || {
        text.parse::<civil::DateTime>()?
            .to_zoned_datetime(TimeZone::system())
    };
    let ago = |_| ZonedDateTime::now().checked_sub(text.parse::<Span>()?.abs());
    let moment = text
        .parse()
        .or_else(|_| local().or_else(ago).map(|it| it.timestamp()));
    moment.map_err(|_| "expected a duration such as 2h or 3d, or a time such as 2026-03-01T02:55")
}

pub(super) fn local(at: Timestamp) -> String {
    at.to_zoned_datetime(TimeZone::system())
        .strftime("%Y-%m-%dT%H:%M:%S%:z")
        .to_string()
}
