//! Whether the processes that lived through the soak grew.
//!
//! The first third is a warm-up, in which each kind of work is met for the first time. A process is
//! compared with itself, at quiet points of the second third and of the last.

use std::collections::BTreeMap;

use super::history::{History, Reading};

pub struct Growth {
    pub who: String,
    /// Heap and stack. File pages come and go with the kernel's cache, and are no leak.
    pub anonymous_kib: Trend,
    pub resident_kib: Trend,
    pub descriptors: Trend,
}

/// The readings of one quantity, by third of the run.
pub struct Trend(pub [Vec<f64>; 3]);

impl Trend {
    /// The highest of the second third.
    pub fn settled(&self) -> f64 {
        self.0[1].iter().copied().fold(f64::MIN, f64::max)
    }

    /// By how much every reading of the last third is above all of the second. Pooled connections
    /// come and go, so a single high reading is not growth.
    pub fn rise(&self) -> f64 {
        let lowest = self.0[2].iter().copied().fold(f64::MAX, f64::min);
        (lowest - self.settled()).max(0.0)
    }
}

pub(super) fn measure(history: &History) -> Vec<Growth> {
    let mut lives = BTreeMap::<_, [Vec<&Reading>; 3]>::new();
    for reading in &history.readings {
        let third = 3.0 * (reading.at - history.began) / (history.now - history.began);
        let thirds = lives.entry((&reading.who, reading.born.to_bits()));
        thirds.or_default()[(third as usize).min(2)].push(reading);
    }
    // One that was started after the warm-up would show its own warm-up as growth.
    let warm = history.began + (history.now - history.began) / 3.0;
    lives.retain(|(_, born), [_, middle, last]| {
        f64::from_bits(*born) < warm && !middle.is_empty() && !last.is_empty()
    });
    let growth = |((who, _), thirds): ((&String, _), [Vec<&Reading>; 3])| {
        let trend = |of: fn(&Reading) -> f64| {
            Trend(
                thirds
                    .each_ref()
                    .map(|all| all.iter().map(|it| of(it)).collect()),
            )
        };
        Growth {
            who: who.clone(),
            anonymous_kib: trend(|it| it.anonymous_kib),
            resident_kib: trend(|it| it.resident_kib),
            descriptors: trend(|it| it.descriptors),
        }
    };
    lives.into_iter().map(growth).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Of nine quiet points, each with the process's birth and its descriptors.
    fn rises(readings: [(f64, f64); 9]) -> Vec<f64> {
        let reading = |(index, (born, descriptors)): (usize, _)| Reading {
            at: index as f64 + 0.5,
            born,
            descriptors,
            ..Reading::default()
        };
        let history = History {
            now: 9.0,
            readings: readings.into_iter().enumerate().map(reading).collect(),
            ..History::default()
        };
        Vec::from_iter(measure(&history).iter().map(|it| it.descriptors.rise()))
    }

    #[test]
    fn a_leak_shows_and_neither_warming_up_nor_noise_does() {
        let of_one = |counts: [u8; 9]| rises(counts.map(|it| (0.0, it.into())));
        assert_eq!(of_one([1, 2, 3, 4, 5, 6, 7, 8, 9]), [1.0]);
        assert_eq!(of_one([1, 5, 8, 9, 9, 9, 9, 9, 9]), [0.0]);
        assert_eq!(of_one([8, 9, 8, 9, 8, 8, 10, 8, 9]), [0.0]);
    }

    #[test]
    fn a_restart_does_not_pass_for_no_growth() {
        let restarted = std::array::from_fn(|index| (if index < 5 { 0.0 } else { 5.0 }, 1.0));
        assert!(rises(restarted).is_empty());
    }
}
