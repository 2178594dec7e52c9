import type { ComponentChildren } from "preact";
import { amount } from "../format";

/** `paint` is a class that sets the colour. */
export type Segment = [paint: string, value: number, title?: string];

export const shareOf = (value: number, whole: number) =>
  `${whole > 0 ? Math.min(100, (100 * value) / whole) : 0}%`;

/** A stacked bar. It is only a picture, so its figures are always given as text beside it. */
export function Bar(props: { whole: number; segments: Segment[]; children?: ComponentChildren }) {
  return (
    <div class="bar" aria-hidden="true">
      {props.segments
        .filter(([, value]) => value > 0)
        .map(([paint, value, title]) => (
          <span
            key={paint}
            class={paint}
            title={title}
            style={{ width: shareOf(value, props.whole) }}
          />
        ))}
      {props.children}
    </div>
  );
}

export function Legend({ of }: { of: [paint: string, text: string][] }) {
  return (
    <ul class="legend">
      {of.map(([paint, text]) => (
        <li key={paint}>
          <i class={paint} />
          {text}
        </li>
      ))}
    </ul>
  );
}

interface MeterProps {
  resource: string;
  used: number;
  whole: number;
  offered?: number;
  paint?: string;
}

export function Meter({ resource, used, whole, offered = 0, paint = "allocated" }: MeterProps) {
  return (
    <div class="meter">
      <span>
        {amount(resource, used)} <span class="quiet">of {amount(resource, whole)}</span>
      </span>
      <Bar
        whole={whole}
        segments={[
          [paint, used],
          ["offered", offered, "offered"],
        ]}
      />
    </div>
  );
}
