//! An entry's header fields in one exact allocation.
//!
//! As parsed, a field takes 72 bytes beside its text and pins a connection's whole read buffer.
//! Here it takes seven.

use http::{HeaderMap, HeaderName, HeaderValue};
use smallvec::SmallVec;

/// For each field: whose it is, the lengths of its name and value, and the two.
#[derive(Clone, Debug)]
pub struct Packed(Box<[u8]>);

/// Where a field appears. The last is the first two together.
#[derive(Clone, Copy)]
pub enum Side {
    Received = 0b01,
    Outgoing = 0b10,
    Both = 0b11,
}

impl Packed {
    /// A field that is the same, and in the same place, on both sides is kept once.
    pub fn new(received: &HeaderMap, outgoing: &HeaderMap) -> Self {
        let mut fields = SmallVec::<[_; 16]>::new();
        let mut received = received.iter();
        for field in outgoing {
            match received.next() {
                Some(same) if same == field => fields.push((Side::Both, field)),
                other => {
                    fields.push((Side::Outgoing, field));
                    fields.extend(other.map(|other| (Side::Received, other)));
                }
            }
        }
        fields.extend(received.map(|rest| (Side::Received, rest)));

        let size = |(_, (name, value)): &(_, (&HeaderName, &HeaderValue))| {
            PREFIX + name.as_str().len() + value.len()
        };
        let mut bytes = Vec::with_capacity(fields.iter().map(size).sum());
        for &(side, (name, value)) in &fields {
            // `http` limits a name to 64 KiB, and no head that we read comes near 4 GiB.
            bytes.push(side as u8);
            bytes.extend((name.as_str().len() as u16).to_le_bytes());
            bytes.extend((value.len() as u32).to_le_bytes());
            bytes.extend_from_slice(name.as_ref());
            bytes.extend_from_slice(value.as_bytes());
        }
        Self(bytes.into())
    }

    /// The names and values on one side, in order.
    #[inline]
    pub fn text(&self, side: Side) -> impl Iterator<Item = (&[u8], &[u8])> {
        let mut rest = &*self.0;
        let next = move || {
            let (&[sides, a, b, c, d, e, f], text) = rest.split_first_chunk::<PREFIX>()?;
            let (name, text) = text.split_at_checked(u16::from_le_bytes([a, b]).into())?;
            let (value, text) = text.split_at_checked(u32::from_le_bytes([c, d, e, f]) as usize)?;
            rest = text;
            Some((sides & side as u8 != 0).then_some((name, value)))
        };
        std::iter::from_fn(next).flatten()
    }

    /// The same, ready for a header map. They were valid going in, so none is lost coming out.
    #[inline]
    pub fn fields(&self, side: Side) -> impl Iterator<Item = (HeaderName, HeaderValue)> {
        self.text(side).filter_map(|(name, value)| {
            Some((
                HeaderName::from_bytes(name).ok()?,
                HeaderValue::from_bytes(value).ok()?,
            ))
        })
    }

    pub fn size(&self) -> usize {
        self.0.len()
    }
}

const PREFIX: usize = 7;
