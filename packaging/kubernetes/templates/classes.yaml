{{- /* The base's classes, and one like its first for each of the values' own. */}}
{{- $shipped := regexSplit "\n---\\s" (.Files.Get "classes.yaml") -1 }}
{{- range $shipped }}
{{- $class := fromYaml . }}
{{- if not (hasKey $.Values.classes $class.metadata.name) }}
---
{{ toYaml $class }}
{{- end }}
{{- end }}
{{- range $name, $pool := .Values.classes }}
{{- if $pool }}
{{- $class := first $shipped | fromYaml }}
{{- $cel := (first $class.spec.selectors).cel }}
{{- $_ := set $class.metadata "name" $name }}
{{- $_ := set $cel "expression" ($cel.expression | replace (quote "gpu") (trim $pool | lower | quote)) }}
---
{{ toYaml $class }}
{{- end }}
{{- end }}
