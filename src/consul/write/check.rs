//! The times that a check's definition states.

use std::time::Duration;

use jiff::SignedDuration;
use serde_json::Value;

use crate::consul::gojson::Object;

/// `None` if it is absent or zero.
pub(super) fn duration(check: &Object, field: &str) -> Option<Duration> {
    let duration = match check.value(field).ok()? {
        Value::String(text) => text.parse::<SignedDuration>().ok()?.try_into().ok()?,
        nanoseconds => Duration::from_nanos(nanoseconds.as_u64()?),
    };
    Some(duration).filter(|it: &Duration| !it.is_zero())
}

/// A TTL, or as many intervals as it takes to change the status plus any stated timeout.
pub(super) fn settle_time(check: &Object) -> Option<Duration> {
    let Some(interval) = duration(check, "Interval") else {
        return duration(check, "TTL");
    };
    let thresholds = [
        "SuccessBeforePassing",
        "success_before_passing",
        "FailuresBeforeCritical",
        "failures_before_critical",
    ];
    let runs = thresholds
        .iter()
        .filter_map(|field| check.value::<u32>(field).ok())
        .fold(1, u32::max);
    Some(
        interval
            .saturating_mul(runs)
            .saturating_add(duration(check, "Timeout").unwrap_or_default()),
    )
}
