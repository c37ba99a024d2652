//! The access log: a line on stdout for each request, which never waits for it.

mod format;
mod output;
mod redact;

use std::{
    net::IpAddr,
    pin::Pin,
    task::{Context, Poll},
};

use bytes::Bytes;
use http::{Method, Response, request::Parts};
use hyper::body::{Body as HttpBody, Frame, SizeHint};

pub use output::{dropped, flush};
pub use redact::{REDACTED, redacted};

use self::format::{Draft, Ending};
use super::CacheStatus;
use crate::{body::Body, clock, config::AccessLog, failure::Failure, rules::Moment};

/// One request's line. It is written when dropped, so a client that leaves is logged too.
pub struct Line {
    draft: Draft,
    started: Moment,
    head_only: bool,
    ending: Ending,
}

/// What a line says of a request, beyond its head.
pub struct Visit<'a> {
    pub client: IpAddr,
    pub secure: bool,
    pub route: &'a str,
}

impl Line {
    pub fn begin(format: AccessLog, request: &Parts, visit: &Visit) -> Self {
        Self {
            draft: Draft::begin(format, request, visit, clock::wall()),
            started: clock::now(),
            head_only: request.method == Method::HEAD,
            ending: Ending::CLIENT_LEFT,
        }
    }

    /// Writes the line now, or for a body that is still flowing, when that ends.
    pub fn finish(mut self, response: &mut Response<Body>, status: &CacheStatus) {
        self.ending.status = response.status().as_u16();
        self.ending.cache = status.outcome().name();
        self.ending.detail = status.detail();
        match response.body_mut() {
            _ if self.head_only => {}
            Body::Whole(bytes) => self.ending.bytes = bytes.len() as u64,
            flowing => {
                let body = std::mem::replace(flowing, Body::EMPTY);
                *flowing = Body::flowing(Metered { body, line: self });
            }
        }
    }
}

impl Drop for Line {
    fn drop(&mut self) {
        let took = clock::now().since(self.started);
        output::write(self.draft.finish(&self.ending, took));
    }
}

/// A body that adds what passes through it to a line.
struct Metered {
    body: Body,
    line: Line,
}

impl HttpBody for Metered {
    type Data = Bytes;
    type Error = Failure;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Failure>>> {
        let next = Pin::new(&mut self.body).poll_frame(context);
        if let Poll::Ready(Some(Ok(frame))) = &next {
            self.line.ending.bytes += frame.data_ref().map_or(0, |data| data.len() as u64);
        }
        next
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
