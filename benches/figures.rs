//! Medians and spread.

use std::time::Instant;

pub fn quantile(samples: &[f64], share: f64) -> f64 {
    let mut sorted = samples.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted[((sorted.len() - 1) as f64 * share).round() as usize]
}

pub fn median(samples: &[f64]) -> f64 {
    quantile(samples, 0.5)
}

/// Prints the median of the rounds, and their range.
pub fn report(label: &str, unit: &str, rounds: &[f64]) {
    let [least, middle, most] = [0.0, 0.5, 1.0].map(|share| quantile(rounds, share));
    println!("{label:<52} {middle:>8.2} {unit:<4} ({least:.2} to {most:.2})");
}

/// Each round's figure over the other's of the same round.
pub fn ratios(rounds: &[f64], base: &[f64]) -> Vec<f64> {
    rounds
        .iter()
        .zip(base)
        .map(|(it, base)| it / base)
        .collect()
}

pub fn milliseconds(step: impl FnOnce()) -> f64 {
    let started = Instant::now();
    step();
    started.elapsed().as_secs_f64() * 1000.0
}
