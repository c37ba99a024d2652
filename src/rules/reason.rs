//! Why a response was not cached. One name serves `Cache-Status`, the log and the metrics.

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reason {
    Method,
    CacheOff,
    RequestBody,
    Override,
    AmbiguousPath,
    Credentials,
    Unchecked,
    CheckRefused,
    Personal,
    WebSocket,
    ClientNoStore,
    Status,
    EventStream,
    NoStore,
    NoCache,
    Private,
    NotPublic,
    VariesOnEverything,
    SetCookie,
    NoLifetime,
    Expired,
    UnknownEncoding,
    TooLarge,
    TooSlow,
    MemoryBusy,
    Purged,
}

impl Reason {
    /// In the order of declaration, so that `reason as usize` is a position here.
    pub const ALL: [Self; 26] = [
        Self::Method,
        Self::CacheOff,
        Self::RequestBody,
        Self::Override,
        Self::AmbiguousPath,
        Self::Credentials,
        Self::Unchecked,
        Self::CheckRefused,
        Self::Personal,
        Self::WebSocket,
        Self::ClientNoStore,
        Self::Status,
        Self::EventStream,
        Self::NoStore,
        Self::NoCache,
        Self::Private,
        Self::NotPublic,
        Self::VariesOnEverything,
        Self::SetCookie,
        Self::NoLifetime,
        Self::Expired,
        Self::UnknownEncoding,
        Self::TooLarge,
        Self::TooSlow,
        Self::MemoryBusy,
        Self::Purged,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Method => "method",
            Self::CacheOff => "cache-off",
            Self::RequestBody => "request-body",
            Self::Override => "override-header",
            Self::AmbiguousPath => "ambiguous-path",
            Self::Credentials => "credentials",
            Self::Unchecked => "auth-unchecked",
            Self::CheckRefused => "auth-refused",
            Self::Personal => "private-to-client",
            Self::WebSocket => "websocket",
            Self::ClientNoStore => "client-no-store",
            Self::Status => "status",
            Self::EventStream => "event-stream",
            Self::NoStore => "no-store",
            Self::NoCache => "no-cache",
            Self::Private => "private",
            Self::NotPublic => "not-public",
            Self::VariesOnEverything => "vary-star",
            Self::SetCookie => "set-cookie",
            Self::NoLifetime => "no-lifetime",
            Self::Expired => "expired",
            Self::UnknownEncoding => "unknown-encoding",
            Self::TooLarge => "too-large",
            Self::TooSlow => "too-slow",
            Self::MemoryBusy => "memory-busy",
            Self::Purged => "purged",
        }
    }

    /// What is happening and the setting that changes it; `None` where nothing is amiss.
    pub fn advice(self) -> Option<&'static str> {
        Some(match self {
            Self::Credentials => {
                "requests carry cookies or other credentials. If the answer is the same for \
                 everyone, set credentials = \"strip\"; if not, credentials = \"per_client\". List \
                 harmless cookies in ignore_cookies"
            }
            Self::Unchecked => {
                "auth_check cannot vouch for these requests: they have no credentials, or paths that \
                 can be read in several ways. Its path should answer 401 to a stranger"
            }
            Self::Personal => {
                "the origin says private to a signed-in client, which auth_check never shares. Have \
                 the origin leave it out, or set credentials = \"per_client\" instead"
            }
            Self::NoStore => {
                "the origin says no-store. If that is only its framework's default, set a ttl and \
                 add \"no-store\" to ignore_origin"
            }
            Self::NoCache => {
                "the origin says no-cache, so every request goes to it. If that is only its \
                 framework's default, set a ttl and add \"no-cache\" to ignore_origin"
            }
            Self::Private => {
                "the origin says private. If that is only its framework's default, set a ttl and \
                 add \"private\" to ignore_origin"
            }
            Self::NotPublic => {
                "requests carry credentials, and under credentials = \"if_public\" the origin must \
                 say public or s-maxage"
            }
            Self::VariesOnEverything => "the origin says Vary: *, which no cache can satisfy",
            Self::SetCookie => {
                "the origin sets cookies. To store answers without them, set set_cookie = \"strip\""
            }
            Self::NoLifetime => {
                "the origin gives no lifetime. Set a ttl on a [[route]] for this path, or have the \
                 origin send Cache-Control: max-age"
            }
            Self::Expired => {
                "answers are stale on arrival, by max-age=0, no-cache, Expires, Age or a Date from \
                 a slow clock. To overrule the origin, set a ttl and add \"max-age\", \"no-cache\" \
                 or \"expires\" to ignore_origin"
            }
            Self::TooLarge => "bodies are larger than [cache] max_object",
            Self::MemoryBusy => {
                "too many large bodies are arriving at once. Raise [cache] max_memory"
            }
            Self::Method
            | Self::CacheOff
            | Self::RequestBody
            | Self::Override
            | Self::AmbiguousPath
            | Self::CheckRefused
            | Self::WebSocket
            | Self::ClientNoStore
            | Self::Status
            | Self::EventStream
            | Self::UnknownEncoding
            | Self::TooSlow
            | Self::Purged => return None,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_reason_is_listed_at_its_own_position() {
        for (position, reason) in Reason::ALL.into_iter().enumerate() {
            assert_eq!(reason as usize, position);
        }
    }
}
