//! The look before a caller's own call. What follows is far less sure without it.

use std::pin::pin;
use std::time::Duration;

use tokio::time::timeout;

use crate::consul::Error;

/// What a caller's own call may be held up for the sake of looking first.
pub(super) const LOOK_TIMEOUT: Duration = Duration::from_millis(800);

/// Tries a second time if the first fails, or beside the first if that is slow.
pub(super) async fn look_within<T, F>(budget: Duration, look: impl Fn() -> F) -> Result<T, Error>
where
    F: Future<Output = Result<T, Error>>,
{
    let is_worth_repeating =
        |error: &Error| error.is_transient() && (error.may_have_arrived() || !error.is_unreachable());
    let twice = async {
        let mut first = pin!(look());
        match timeout(budget / 2, &mut first).await {
            Ok(Err(error)) if is_worth_repeating(&error) => look().await,
            Ok(seen) => seen,
            Err(_) => tokio::select! {
                seen = first => seen,
                seen = look() => seen,
            },
        }
    };
    timeout(budget, twice).await.unwrap_or(Err(Error::Timeout(LOOK_TIMEOUT)))
}
