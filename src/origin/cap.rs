//! Limits how many requests an origin works on at once, with a bounded queue for the rest.

use std::{pin::pin, sync::Arc, time::Duration};

use http::{Request, Response, header::EXPECT};
use parking_lot::Mutex;
use tokio::{
    sync::{Notify, OwnedSemaphorePermit, Semaphore},
    time::timeout,
};
use tower::Service;

use super::{
    Call, Fetched, Pending, Urgency,
    adaptive::{Controller, Sample},
    always_ready,
    seats::{Seats, Taken},
};
use crate::{
    body::{Body, READ_AHEAD},
    clock, config,
    failure::Failure,
    rules::{self, Moment},
};

pub struct Cap {
    seats: Arc<Seats>,
    /// Background work needs one of these as well.
    background_share: Arc<Seats>,
    /// Transfers that a client paces have these instead, so that they cannot starve misses.
    transfers: Arc<Semaphore>,
    queue: Semaphore,
    background_queue: Semaphore,
    queue_timeout: Duration,
    seat_freed: Notify,
    /// Sets the number of seats, with `adaptive_concurrency`.
    controller: Option<Mutex<Controller>>,
}

/// How much of a cap is taken.
pub struct Occupancy {
    pub in_flight: usize,
    pub limit: usize,
    pub queued: usize,
    pub transfers: usize,
}

/// One request's place at the origin.
pub struct Seat {
    cap: Arc<Cap>,
    kind: SeatKind,
}

enum SeatKind {
    Work { _seat: Taken, _share: Option<Taken> },
    Transfer { _transfer: OwnedSemaphorePermit },
    Left,
}

impl Cap {
    pub fn new(settings: &config::Origin) -> Self {
        let permits = |count: usize| Semaphore::new(count.min(Semaphore::MAX_PERMITS));
        let max = settings.max_concurrency;
        let controller =
            (settings.adaptive_concurrency).then(|| Controller::new(max, clock::now()));
        let limit = controller.as_ref().map_or(max, Controller::limit);
        Self {
            seats: Seats::new(limit),
            background_share: Seats::new(background_share(limit)),
            controller: controller.map(Mutex::new),
            transfers: Arc::new(permits(settings.max_transfers)),
            queue: permits(settings.max_queue),
            background_queue: permits(settings.max_queue.max(1)),
            queue_timeout: settings.queue_timeout,
            seat_freed: Notify::new(),
        }
    }

    pub fn occupancy(&self, settings: &config::Origin) -> Occupancy {
        Occupancy {
            in_flight: self.seats.in_use(),
            limit: self.seats.size(),
            queued: (settings.max_queue).saturating_sub(self.queue.available_permits()),
            transfers: (settings.max_transfers).saturating_sub(self.transfers.available_permits()),
        }
    }

    async fn seat(self: Arc<Self>, urgency: Urgency) -> Result<Seat, Failure> {
        let seated = async {
            match urgency {
                Urgency::Waiting => self.next_seat().await,
                Urgency::Until(left) => tokio::select! {
                    biased;
                    seated = self.next_seat() => seated,
                    () = left.cancelled() => Err(Failure::QueueTimedOut),
                },
                Urgency::Background(awaited) => tokio::select! {
                    biased;
                    () = awaited.notified() => self.next_seat().await,
                    seated = self.spare_seat() => seated,
                },
            }
        };
        let kind = timeout(self.queue_timeout, seated)
            .await
            .unwrap_or(Err(Failure::QueueTimedOut))?;
        self.adapt(Controller::sent);
        Ok(Seat { cap: self, kind })
    }

    async fn next_seat(&self) -> Result<SeatKind, Failure> {
        let seat = match self.seats.try_take() {
            Some(seat) => seat,
            None => {
                self.adapt(Controller::queued);
                let _place = self.queue.try_acquire().map_err(|_| Failure::QueueFull)?;
                self.seats.take().await
            }
        };
        Ok(SeatKind::Work {
            _seat: seat,
            _share: None,
        })
    }

    /// A seat that no client wants: a freed one goes straight to the queue if there is any.
    async fn spare_seat(&self) -> Result<SeatKind, Failure> {
        let _place = self
            .background_queue
            .try_acquire()
            .map_err(|_| Failure::QueueFull)?;
        let share = Some(self.background_share.take().await);
        loop {
            let mut freed = pin!(self.seat_freed.notified());
            freed.as_mut().enable();
            if let Some(seat) = self.seats.try_take() {
                return Ok(SeatKind::Work {
                    _seat: seat,
                    _share: share,
                });
            }
            freed.await;
        }
    }

    fn transfer(self: &Arc<Self>) -> Result<Seat, Failure> {
        let transfer = self.transfers.clone().try_acquire_owned();
        let kind = SeatKind::Transfer {
            _transfer: transfer.map_err(|_| Failure::TooManyTransfers)?,
        };
        Ok(Seat {
            cap: self.clone(),
            kind,
        })
    }

    /// Gives the controller news, and follows its limit.
    fn adapt(&self, tell: impl FnOnce(&mut Controller, Moment)) {
        let Some(mut controller) = self.controller.as_ref().map(Mutex::lock) else {
            return;
        };
        tell(&mut controller, clock::now());
        let limit = controller.limit();
        if limit != self.seats.size() {
            self.seats.resize(limit);
            self.background_share.resize(background_share(limit));
            self.seat_freed.notify_waiters();
        }
    }
}

/// How many of `limit` seats background work may take.
pub fn background_share(limit: usize) -> usize {
    (limit / 4).max(1)
}

/// Whether the origin did the work. `None` if the outcome was not its doing.
fn succeeded(outcome: &Result<Response<Body>, Failure>) -> Option<bool> {
    match outcome {
        Ok(response) => Some(!rules::is_failure(response.status())),
        Err(Failure::Unreachable | Failure::Garbled | Failure::TimedOut) => Some(false),
        Err(_) => None,
    }
}

impl Seat {
    /// Lets a client set the pace from here on: the request then counts against `max_transfers`
    /// instead of `max_concurrency`.
    pub fn become_transfer(&mut self) -> Result<(), Failure> {
        if !matches!(self.kind, SeatKind::Transfer { .. }) {
            *self = self.cap.transfer()?;
        }
        Ok(())
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.kind = SeatKind::Left;
        self.cap.seat_freed.notify_one();
    }
}

#[derive(Clone)]
pub struct Capped<S> {
    inner: S,
    cap: Arc<Cap>,
}

impl<S> Capped<S> {
    pub fn new(inner: S, cap: Arc<Cap>) -> Self {
        Self { inner, cap }
    }
}

impl<S> Service<Call> for Capped<S>
where
    S: Service<Request<Body>, Future = Pending<Response<Body>>> + Clone + Send + 'static,
{
    type Response = Fetched;
    type Error = Failure;
    type Future = Pending<Fetched>;

    always_ready!();

    fn call(&mut self, mut call: Call) -> Self::Future {
        let Self { mut inner, cap } = self.clone();
        Box::pin(async move {
            gather_upload(&mut call.request).await?;
            let is_work = call.request.body().is_whole();
            let seat = if is_work {
                cap.clone().seat(call.urgency).await?
            } else {
                cap.transfer()?
            };
            let (sent, concurrency) = (clock::now(), cap.seats.in_use());
            let outcome = inner.call(call.request).await;
            let took = clock::now().since(sent);
            if is_work && let Some(succeeded) = succeeded(&outcome) {
                // Either end alone reads low when requests come and go in waves.
                let concurrency = concurrency.max(cap.seats.in_use());
                let sample = Sample {
                    took,
                    succeeded,
                    concurrency,
                };
                cap.adapt(|controller, now| controller.answered(sample, now));
            }
            let response = outcome?;
            let seat = (!response.body().is_whole()).then_some(seat);
            Ok(Fetched {
                response,
                seat,
                took,
            })
        })
    }
}

/// Reads a small, prompt upload before it takes a seat, so that no seat waits on a client.
async fn gather_upload(request: &mut Request<Body>) -> Result<(), Failure> {
    // Whether a large upload should begin at all is for the origin to say.
    let small = (request.body().length()).is_some_and(|length| length <= READ_AHEAD);
    if small || !request.headers().contains_key(EXPECT) {
        request.headers_mut().remove(EXPECT);
        let body = std::mem::replace(request.body_mut(), Body::EMPTY);
        *request.body_mut() = body.read_ahead(Duration::from_millis(250)).await?;
    }
    Ok(())
}
