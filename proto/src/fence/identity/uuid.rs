//! A machine's system UUID, as its BMC and its kubelet report it.

use std::fmt;

use super::Observation;

/// What boards ship with when their maker has set no UUID.
const PLACEHOLDERS: [u128; 3] = [0, u128::MAX, 0x03000200_0400_0500_0006_000700080009];

/// Sixteen bytes, in the order in which they were reported.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SystemUuid(pub [u8; 16]);

impl SystemUuid {
    /// Reads a Node's `systemUUID`. One that comes from `/etc/machine-id` has no hyphens.
    pub fn parse(text: &str) -> Option<Self> {
        let digits = text.trim().replace('-', "");
        let number = u128::from_str_radix(&digits, 16).ok()?;
        (digits.len() == 32).then(|| Self(number.to_be_bytes()))
    }

    /// Whether two reports are of one machine. Firmware uses RFC 4122's byte order, SMBIOS's, whose
    /// first three fields are little-endian, or IPMI's, which reverses all.
    pub fn matches(self, other: Self) -> bool {
        let mut smbios = other.0;
        for field in [0..4, 4..6, 6..8] {
            smbios[field].reverse();
        }
        [other.0, smbios].into_iter().any(|mut bytes| {
            let is_same = self.0 == bytes;
            bytes.reverse();
            is_same || self.0 == bytes
        })
    }

    /// What it means that a device of `node` reports this UUID, given the UUIDs of all Nodes.
    pub fn observed_for<'a>(
        self,
        node: &str,
        nodes: impl IntoIterator<Item = (&'a str, Self)>,
    ) -> Observation {
        let is_placeholder = (PLACEHOLDERS.iter()).any(|it| self.matches(Self(it.to_be_bytes())));
        let mut owners = nodes.into_iter().filter(|(_, uuid)| self.matches(*uuid));
        match (owners.next(), owners.next()) {
            (Some((owner, _)), None) if !is_placeholder && owner == node => Observation::OwnUuid,
            (Some((owner, _)), None) if !is_placeholder => Observation::UuidOf(owner.into()),
            _ => Observation::UnknownUuid(self),
        }
    }
}

impl fmt::Display for SystemUuid {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let digits = format!("{:032x}", u128::from_be_bytes(self.0));
        let fields = [0..8, 8..12, 12..16, 16..20, 20..32].map(|field| &digits[field]);
        formatter.write_str(&fields.join("-"))
    }
}
