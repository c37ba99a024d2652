//! The workloads, and what levee must reach in each.

use std::{io::Write, sync::LazyLock};

use flate2::{Compression, write::GzEncoder};

use crate::{
    driver::Driver,
    support::{
        BROWSER_ENCODINGS,
        origin::{Reply, Request, json},
        proxy::{
            Contender::{
                self, Haproxy, Hyper, LeveeLogging, Nginx, PlainHit, TrafficServer, Varnish,
            },
            other_routes,
        },
        wrk::{Keys, Load},
    },
};

pub struct Row {
    pub name: &'static str,
    pub about: &'static str,
    pub driver: Driver,
    pub load: Load,
    pub prefix: &'static str,
    pub origin: fn(&Request) -> Reply,
    /// TOML for levee, beyond its defaults.
    pub settings: fn() -> String,
    pub status: u16,
    pub expect: Expect,
    pub peers: &'static [Contender],
    /// Multiples of a peer's requests per CPU-second. At a fixed rate, the target is the best p99.
    pub must_reach: &'static [(f64, Contender)],
}

/// What a proxy must have done for its figures to count.
#[derive(Clone, Copy, PartialEq)]
pub enum Expect {
    Hits,
    CompressedHits,
    StaleHits,
    StoredMisses,
    Passes,
}

const ONE_KEY: Load = Load::on(Keys::One);

const HIT: Row = Row {
    name: "",
    about: "",
    driver: Driver::Wrk,
    load: ONE_KEY,
    prefix: "/items/",
    origin: |_| cacheable(KIB),
    settings: String::new,
    status: 200,
    expect: Expect::Hits,
    peers: &[PlainHit],
    must_reach: &[],
};

pub const ROWS: &[Row] = &[
    Row {
        name: "hit-1k",
        about: "1 KiB hit",
        peers: &[Nginx, Haproxy, Varnish, TrafficServer, Hyper, LeveeLogging],
        must_reach: &[(1.8, Nginx), (1.25, Haproxy)],
        ..HIT
    },
    Row {
        name: "hit-zipf",
        about: "Zipf hits over 20,000 keys",
        load: Load::on(Keys::Zipf(20_000)),
        peers: &[Nginx, Haproxy],
        must_reach: &[(1.7, Nginx)],
        ..HIT
    },
    Row {
        name: "hit-2000-connections",
        about: "1 KiB hit, 2,000 connections",
        load: ONE_KEY.over(2000),
        peers: &[Nginx, Hyper],
        must_reach: &[(1.7, Nginx)],
        ..HIT
    },
    Row {
        name: "hit-30k-compressed",
        about: "30 KiB hit, a browser's `Accept-Encoding`",
        load: ONE_KEY.with(&[BROWSER_ENCODINGS]),
        origin: gzipped_on_request,
        expect: Expect::CompressedHits,
        peers: &[Nginx, Haproxy],
        must_reach: &[(1.8, Nginx)],
        ..HIT
    },
    Row {
        name: "hit-30k-plain",
        about: "30 KiB hit, uncompressed",
        origin: |_| cacheable(30 * KIB),
        peers: &[Nginx, Hyper],
        must_reach: &[(1.1, Nginx)],
        ..HIT
    },
    Row {
        name: "hit-1m",
        about: "1 MiB hit, uncompressed",
        origin: |_| cacheable(KIB * KIB),
        peers: &[Nginx, Hyper],
        ..HIT
    },
    Row {
        name: "miss",
        about: "Miss and store, 1 KiB",
        load: Load::on(Keys::Unique),
        expect: Expect::StoredMisses,
        peers: &[TrafficServer, Haproxy],
        must_reach: &[(1.3, TrafficServer)],
        ..HIT
    },
    // nginx and Varnish are told that this path is uncacheable. levee has to find out.
    Row {
        name: "pass",
        about: "Uncacheable pass-through, 1 KiB",
        prefix: "/uncacheable/",
        origin: |_| Reply::ok(json(KIB)).no_store(),
        expect: Expect::Passes,
        peers: &[Haproxy],
        must_reach: &[(0.85, Haproxy)],
        ..HIT
    },
    Row {
        name: "hit-tls",
        about: "1 KiB hit over TLS",
        driver: Driver::WrkOverTls,
        peers: &[Nginx],
        must_reach: &[(1.2, Nginx)],
        ..HIT
    },
    Row {
        name: "hit-http2",
        about: "1 KiB hit over HTTP/2 and TLS",
        driver: Driver::H2load,
        load: ONE_KEY.over(16),
        peers: &[Nginx],
        must_reach: &[(1.2, Nginx)],
        ..HIT
    },
    Row {
        name: "hit-new-connection",
        about: "1 KiB hit, a new connection each",
        load: ONE_KEY.with(&["Connection: close"]),
        peers: &[Nginx, Hyper],
        must_reach: &[(1.2, Nginx)],
        ..HIT
    },
    Row {
        name: "alone-rate-limit",
        about: "1 KiB hit on a route with a rate limit",
        settings: || route("rate_limit = { rate = '1000000/s' }"),
        ..HIT
    },
    Row {
        name: "alone-vary",
        about: "1 KiB hit with `Vary`",
        load: ONE_KEY.with(&["Accept-Language: de-DE,de;q=0.9"]),
        origin: |_| {
            Reply::ok(json(KIB)).with("Cache-Control: max-age=3600\r\nVary: Accept-Language\r\n")
        },
        ..HIT
    },
    Row {
        name: "alone-key-options",
        about: "1 KiB hit with every `key` option",
        prefix: "/items/1?utm_source=mail&size=20&page=",
        load: ONE_KEY.with(&["X-Store: 7", "Cookie: _ga=GA1.2.3; currency=EUR"]),
        settings: || {
            route(
                "key = { drop_query = ['utm_*'], sort_query = true, \
                 headers = ['x-store'], cookies = ['currency'] }",
            )
        },
        ..HIT
    },
    Row {
        name: "alone-1000-routes",
        about: "1 KiB hit among 1,000 routes",
        settings: || other_routes(999) + &route(""),
        ..HIT
    },
    Row {
        name: "alone-stale",
        about: "Stale 1 KiB hit, its refreshes failing",
        origin: |_| {
            Reply::ok(json(KIB))
                .with("Cache-Control: max-age=60, stale-while-revalidate=3600\r\nAge: 120\r\n")
        },
        expect: Expect::StaleHits,
        ..HIT
    },
    Row {
        name: "alone-304",
        about: "304 for `If-None-Match`",
        load: ONE_KEY.with(&["If-None-Match: \"1\""]),
        status: 304,
        ..HIT
    },
    Row {
        name: "alone-404",
        about: "404 hit",
        origin: |_| Reply::not_found().with("Cache-Control: max-age=3600\r\n"),
        status: 404,
        ..HIT
    },
    Row {
        name: "p99-paced",
        about: "p99 of 10,000 hits a second",
        driver: Driver::Paced,
        peers: &[Nginx, Haproxy, Varnish, TrafficServer],
        ..HIT
    },
    Row {
        name: "p99-oha",
        about: "p99 of 10,000 hits a second, by oha",
        driver: Driver::Oha,
        peers: &[Nginx, Haproxy, Varnish, TrafficServer],
        ..HIT
    },
];

fn route(settings: &str) -> String {
    format!("[[route]]\npath = '/items/{{id}}'\n{settings}")
}

const KIB: usize = 1024;

fn cacheable(length: usize) -> Reply {
    Reply::ok(json(length)).with("Cache-Control: max-age=3600\r\nETag: \"1\"\r\n")
}

/// The peers store the origin's gzip copy. levee makes its own.
fn gzipped_on_request(request: &Request) -> Reply {
    static GZIPPED: LazyLock<Vec<u8>> = LazyLock::new(|| {
        let mut encoder = GzEncoder::new(Vec::new(), Compression::default());
        let written = encoder.write_all(json(30 * KIB));
        written
            .and(encoder.finish())
            .expect("a Vec takes any write")
    });
    if request.accepts_gzip() {
        Reply::ok(&GZIPPED).with(
            "Cache-Control: max-age=3600\r\nETag: \"1-gzip\"\r\nVary: Accept-Encoding\r\n\
             Content-Encoding: gzip\r\n",
        )
    } else {
        cacheable(30 * KIB)
            .with("Cache-Control: max-age=3600\r\nETag: \"1\"\r\nVary: Accept-Encoding\r\n")
    }
}
