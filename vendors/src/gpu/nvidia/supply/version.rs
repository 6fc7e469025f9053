//! The versions of drivers, of CUDA and of architectures: numbers with dots between them.

/// Zeros at the end count for nothing, so 12.0 is 12, and 535.1 is above 535.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Version(Vec<u64>);

impl Version {
    pub(super) fn parse(text: &str) -> Option<Self> {
        let numbers = text.split('.').map(|number| number.parse().ok());
        let mut numbers: Vec<u64> = numbers.collect::<Option<_>>()?;
        while numbers.pop_if(|last| *last == 0).is_some() {}
        Some(Self(numbers))
    }

    pub(super) fn major(&self) -> u64 {
        self.0.first().copied().unwrap_or(0)
    }
}
