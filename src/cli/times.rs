//! Times as operators type and read them.

use jiff::tz::TimeZone;
use jiff::{Span, Timestamp, ZonedDateTime, civil};

/// A time with no offset is this host's local time.
pub(super) fn moment(text: &str) -> Result<Timestamp, &'static str> {
    moment_before(text.trim(), &ZonedDateTime::now())
        .ok_or("expected a duration such as 2h or 3d, or a time such as 03:00 or 2026-03-01T02:55")
}

fn moment_before(text: &str, now: &ZonedDateTime) -> Option<Timestamp> {
    let local = |time: civil::DateTime| {
        Some(
            time.to_zoned_datetime(now.time_zone().clone())
                .ok()?
                .timestamp(),
        )
    };
    // People leave out the zero of 03:00, which the parser wants.
    let padded = format!("{}{text}", if text.find(':') == Some(1) { "0" } else { "" });
    let latest = |time: civil::Time| {
        let on = |day: civil::Date| local(day.to_datetime(time));
        on(now.date())
            .filter(|today| *today <= now.timestamp())
            .or_else(|| on(now.date().yesterday().ok()?))
    };
    let with_offset = text.parse().ok();
    with_offset
        .or_else(|| local(text.parse().ok()?))
        .or_else(|| latest(padded.parse().ok().filter(|_| text.contains(':'))?))
        .or_else(|| {
            Some(
                now.checked_sub(text.parse::<Span>().ok()?.abs())
                    .ok()?
                    .timestamp(),
            )
        })
}

pub(super) fn ago(then: Timestamp) -> String {
    period(
        Timestamp::now()
            .duration_since(then)
            .as_secs()
            .max(0)
            .unsigned_abs(),
    )
}

pub(super) fn period(seconds: u64) -> String {
    format!(
        "{:#}",
        jiff::SignedDuration::from_secs(seconds.cast_signed())
    )
}

pub(super) fn local(at: Timestamp) -> String {
    at.to_zoned_datetime(TimeZone::system())
        .strftime("%Y-%m-%dT%H:%M:%S%:z")
        .to_string()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_of_day_is_the_latest_such_time() {
        let now = "2026-03-02T02:00:00Z"
            .parse::<Timestamp>()
            .unwrap()
            .to_zoned_datetime(TimeZone::fixed(jiff::tz::offset(2)));
        for (text, expected) in [
            ("03:00", Some("2026-03-02T01:00:00Z")),
            ("3:00", Some("2026-03-02T01:00:00Z")),
            ("04:00:01", Some("2026-03-01T02:00:01Z")),
            ("2026-02-01T03:00", Some("2026-02-01T01:00:00Z")),
            ("2026-02-01T03:00Z", Some("2026-02-01T03:00:00Z")),
            ("2h", Some("2026-03-02T00:00:00Z")),
            ("03", None),
            ("25:00", None),
        ] {
            assert_eq!(
                moment_before(text, &now),
                expected.map(|it| it.parse().unwrap()),
                "{text}"
            );
        }
    }
}
