//! The macro that the table of keys is written in.

/// Declares `Config`, `Added`, their sections and `KEYS`.
///
/// A key is `name: Type = default, Applies, kind;`, where the kind is a `kinds::Kind<Type>`.
/// Its doc comment is also its text in the manual and in the example file.
///
/// The structs of the first release cannot gain fields. A section's later keys follow it, as
/// `+ Struct { keys }`, and later sections come last, in square brackets. Both are found under
/// `ExtendedConfig::added`.
macro_rules! keys {
    (
        { $($(#[doc = $top_doc:literal])+
            $top:ident: $top_type:ty = $top_default:expr, $top_applies:ident, $top_kind:expr;)* }
        $($section:ident: $Section:ident {
            $($(#[doc = $doc:literal])+
              $field:ident: $type:ty = $default:expr, $applies:ident, $kind:expr;)*
        } $(+ $Later:ident {
            $($(#[doc = $later_doc:literal])+
              $later:ident: $later_type:ty = $later_default:expr, $later_applies:ident, $later_kind:expr;)*
        })?)*
        [ $($new_section:ident: $New:ident {
            $($(#[doc = $new_doc:literal])+
              $new:ident: $new_type:ty = $new_default:expr, $new_applies:ident, $new_kind:expr;)*
        })* ]
    ) => {
        /// The settings that the first release had. Fields are named as the keys are.
        #[derive(Clone, Debug, PartialEq)]
        pub struct Config {
            $($(#[doc = $top_doc])+ pub $top: $top_type,)*
            $(#[doc = concat!("The `", stringify!($section), ".*` keys.")] pub $section: $Section,)*
        }

        impl Default for Config {
            fn default() -> Self {
                Self { $($top: $top_default,)* $($section: $Section::default(),)* }
            }
        }

        $(
            #[doc = concat!("The `", stringify!($section), ".*` keys.")]
            #[derive(Clone, Debug, PartialEq)]
            pub struct $Section { $($(#[doc = $doc])+ pub $field: $type,)* }

            impl Default for $Section {
                fn default() -> Self {
                    Self { $($field: $default,)* }
                }
            }
        )*

        /// The settings that have been added since. Fields are named as the keys are.
        #[derive(Clone, Debug, Default, PartialEq)]
        #[non_exhaustive]
        pub struct Added {
            $($(#[doc = concat!("More `", stringify!($section), ".*` keys.")] pub $section: $Later,)?)*
            $(#[doc = concat!("The `", stringify!($new_section), ".*` keys.")] pub $new_section: $New,)*
        }

        $($(keys!(@added concat!("More `", stringify!($section), ".*` keys."), $Later,
            $([$($later_doc),+] $later: $later_type = $later_default;)*);)?)*
        $(keys!(@added concat!("The `", stringify!($new_section), ".*` keys."), $New,
            $([$($new_doc),+] $new: $new_type = $new_default;)*);)*

        /// Every key, in the manual's order.
        pub static KEYS: &[Key] = &[
            $(keys!(@key stringify!($top), [$top], $top_type, $top_applies, $top_kind,
                [$($top_doc),+]),)*
            $(
                $(keys!(@key concat!(stringify!($section), ".", stringify!($field)),
                    [$section.$field], $type, $applies, $kind, [$($doc),+]),)*
                $($(keys!(@key concat!(stringify!($section), ".", stringify!($later)),
                    [added.$section.$later], $later_type, $later_applies, $later_kind,
                    [$($later_doc),+]),)*)?
            )*
            $($(keys!(@key concat!(stringify!($new_section), ".", stringify!($new)),
                [added.$new_section.$new], $new_type, $new_applies, $new_kind, [$($new_doc),+]),)*)*
        ];
    };
    (@added $about:expr, $Struct:ident,
        $([$($doc:literal),+] $field:ident: $type:ty = $default:expr;)*) => {
        #[doc = $about]
        #[derive(Clone, Debug, PartialEq)]
        #[non_exhaustive]
        pub struct $Struct { $($(#[doc = $doc])+ pub $field: $type,)* }

        impl Default for $Struct {
            fn default() -> Self {
                Self { $($field: $default,)* }
            }
        }
    };
    (@key $name:expr, [$($path:tt)+], $type:ty, $applies:ident, $kind:expr, $about:expr) => {
        Key {
            name: $name,
            applies: Applies::$applies,
            about: &$about,
            accepts: || { let kind: Kind<$type> = $kind; kind.accepts },
            read: |config, value| ($kind.read)(value).map(|v| config.$($path)+ = v),
            write: |config| ($kind.write)(&config.$($path)+),
            equal: |one, other| one.$($path)+ == other.$($path)+,
        }
    };
}
pub(super) use keys;
